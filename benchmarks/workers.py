"""A process for each contender. They take turns at each case, so that slow spells hit all alike."""

import contextlib
import json
import math
import os
import subprocess
import sys

from stratagemm.core import timing

THREAD_VARIABLES = ("STRATAGEMM_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
OUTCLASSED = 3  # times as long as the fastest peer, after which a peer has no more turns


def serve(name, cases, threads, seconds):
    """Times the case of each number that it reads."""
    if hasattr(os, "sched_setaffinity"):  # JAX has no other thread setting
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    latest, call = -1, None  # that number only asks whether it has started
    for number in map(int, sys.stdin):
        if number != latest:
            latest, call = number, None
            if call := cases[number].prepare(name, threads):
                timing.settle()  # the check's BLAS threads may still be spinning
        answer = call and timing.seconds(call, seconds)
        if call:
            timing.settle()  # or its threads would spin through the next one's turn
        print(json.dumps(answer), flush=True)


@contextlib.contextmanager
def started(name, threads):
    """Gives a function from a case's number to its time, or to None if the contender has no such job."""
    command = [sys.executable, *sys.argv, "--worker", name]
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(threads))
    process = subprocess.Popen(command, 0, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def time(number):
        process.stdin.write(b"%d\n" % number)
        answer = process.stdout.readline()
        if not answer:
            sys.exit(f"{name} failed. `make bench` installs every peer, and --peers leaves some out")
        return json.loads(answer)

    with process:
        try:
            time(-1)
            yield time
        finally:
            process.kill()


def best_times(number, timers, peers, rounds):
    """Of each contender that has the case."""
    best, racing = {}, list(timers)
    for _ in range(rounds):
        for name in racing:
            if seconds := timers[name](number):
                best[name] = min(seconds, best.get(name, math.inf))
        limit = OUTCLASSED * min((best[name] for name in best if name in peers), default=0)
        racing = [name for name in best if name not in peers or best[name] < limit]
    return best
