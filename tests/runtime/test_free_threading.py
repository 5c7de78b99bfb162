"""Calls from many threads while their caches are emptied. `make test-free-threaded` has no GIL."""

import os

import pytest
from support import python

pytestmark = pytest.mark.cpu_only
SECONDS = float(os.environ.get("RACE_SECONDS", 2))

CALLS = """
    import itertools, sysconfig
    from concurrent.futures import ThreadPoolExecutor
    from support import traced

    assert not (sysconfig.get_config_var("Py_GIL_DISABLED") and sys._is_gil_enabled())
    a, w = np.ones((3, 8, 8), "f"), np.ones((8, 200), "f")
    module = sg.compile(traced(lambda x: sg.relu(x @ x) @ w, a))
    function = sg.jit(lambda x, t: x @ w * t)
    calls = [
        lambda turn: (sg.matmul(a, a), 8),
        lambda turn: (module(a), 64),
        lambda turn: (sg.multiply(a, turn / 4), turn / 4),
        lambda turn: (sg.einsum("bij->bji" + " " * (turn % 300), a), 1),
        lambda turn: (function(a[: turn % 3 + 1], turn / 4), turn * 2),
        lambda turn: (sg.grouped_matmul([a[0]], [w])[0], 8),
    ]
    end = time.monotonic() + float(sys.argv[1])

    def work(thread):
        for turn in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
            for _ in range(20):
                result, expected = calls[(thread + turn) % len(calls)](turn % 1000)
            assert (result == expected).all()

    with ThreadPoolExecutor(8) as pool:
        done = pool.map(work, range(8))
        for turn in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
            sg.set_num_threads(1 + turn % 2)
            time.sleep(turn % 3 / 2000)
        print(len(list(done)))
"""


def test_eight_threads_call_while_one_changes_the_thread_count():
    assert python(CALLS, str(SECONDS), timeout=SECONDS + 120) == "8\n"
