"""Times stratagemm beside its peers, each in a process of its own, and prints a table of ratios."""

import argparse
import contextlib
import itertools
import statistics
import sys
from pathlib import Path

import cases
import contenders
import contractions
import graphs
import groups
import routines
import sweep
import workers
from rich.console import Console
from rich.progress import track
from rich.table import Table

import stratagemm as sg

PEERS = [*contenders.PEERS, "openvino", "scipy"]
SUITES = {
    suite: source
    for source in (cases, graphs, groups, routines, contractions, sweep)
    for suite in source.SUITES
}


def race(chosen, names, threads, rounds):
    """Each contender's best time for each case."""
    with contextlib.ExitStack() as stack:
        timers = {name: stack.enter_context(workers.started(name, threads)) for name in names}
        numbered = track(
            [*enumerate(chosen)], "", console=Console(stderr=True), transient=True, auto_refresh=False
        )
        return {case: workers.best_times(number, timers, PEERS, rounds) for number, case in numbered}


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
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.2, help="for which each turn is timed")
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
        workers.serve(options.worker, chosen, options.threads, options.seconds)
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
