"""Times stratagemm beside its peers, each in a process of its own, and prints a table of ratios."""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import cases
import contenders
import contractions
import graphs
import groups
import routines
import sweep
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import stratagemm as sg
from stratagemm.core import timing

PEERS = [*contenders.PEERS, "openvino", "scipy"]
SUITES = {
    suite: source
    for source in (cases, graphs, groups, routines, contractions, sweep)
    for suite in source.SUITES
}
THREAD_VARIABLES = ("STRATAGEMM_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def race(chosen, names, threads, rounds):
    """Each contender's best time for each case."""
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(threads))
    times = defaultdict(dict)
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        bar = progress.add_task("", total=rounds * len(names) * len(chosen))
        for name in names * rounds:
            command = [sys.executable, __file__, *sys.argv[1:], "--worker", name]
            with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as worker:
                for case, line in zip(chosen, worker.stdout, strict=False):
                    if seconds := json.loads(line):
                        times[case][name] = min(seconds, times[case].get(name, math.inf))
                    progress.update(bar, advance=1, description=name, refresh=True)
            if worker.returncode:
                sys.exit(f"{name} failed. `make bench` installs every peer, and --peers leaves some out")
    return times


def headline(row, ours):
    """The first of our interfaces that has the case."""
    return next((name for name in ours if name in row), None)


def ratio(row, ours):
    return min(seconds for name, seconds in row.items() if name in PEERS) / row[ours]


def report(times, ours, worst):
    table = Table("case", "fastest peer", box=None)
    for heading in ("its us", *(f"{name} {what}" for name in ours for what in ("us", "ratio")), "GFLOP/s"):
        table.add_column(heading, justify="right")
    ranked = sorted(times.items(), key=lambda item: ratio(item[1], headline(item[1], ours)))
    for case, row in ranked[:worst] if worst else times.items():
        peer, figures = min(row.keys() & PEERS, key=row.get), []
        for name in ours:
            figures += [f"{row[name] * 1e6:,.1f}", f"{ratio(row, name):.2f}"] if name in row else ["", ""]
        table.add_row(
            str(case),
            peer,
            f"{row[peer] * 1e6:,.1f}",
            *figures,
            f"{case.flops / row[headline(row, ours)] / 1e9:.0f}",
        )
    Console(width=None if sys.stdout.isatty() else 220).print(table)
    for suite, name in itertools.product(dict.fromkeys(case.suite for case in times), ours):
        if ratios := [ratio(row, name) for case, row in times.items() if case.suite == suite and name in row]:
            mean = statistics.geometric_mean(ratios)
            behind = f"{sum(each < 0.85 for each in ratios)} of {len(ratios)} under 0.85x"
            print(f"{suite}, {name}: geometric mean {mean:.2f}x, worst {min(ratios):.2f}x, {behind}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="all of them if none is given")
    parser.add_argument("--seed", type=int, help="draw fresh cases in place of the fixed ones")
    parser.add_argument("--count", type=int, default=12, help="how many to draw for each suite")
    parser.add_argument("--ours", nargs="+", choices=contenders.OURS, default=["compiled", "arrays"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--threads", type=int, default=sg.get_num_threads())
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.25, help="for which each case is timed")
    parser.add_argument("--worst", type=int, help="list only so many cases, the worst first")
    parser.add_argument("--chart", type=Path, help="draw the ratios in this .svg or .png file")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    chosen = []
    for suite in options.suite or SUITES:
        source = SUITES[suite]
        chosen += (
            source.fixed(suite) if options.seed is None else source.drawn(suite, options.seed, options.count)
        )
    if options.worker:
        if hasattr(os, "sched_setaffinity"):  # JAX has no other thread setting
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
        for case in chosen:
            call = case.prepare(options.worker, options.threads)
            timing.settle()  # the check's BLAS threads may still be spinning
            print(json.dumps(call and timing.seconds(call, options.seconds)), flush=True)
        return
    times = race(chosen, options.ours + options.peers, options.threads, options.rounds)
    times = {case: row for case, row in times.items() if row.keys() & PEERS and headline(row, options.ours)}
    report(times, options.ours, options.worst)
    if options.chart:
        import chart

        chart.draw(
            {case: ratio(row, headline(row, options.ours)) for case, row in times.items()},
            options.peers,
            options.chart,
        )


if __name__ == "__main__":
    main()
