import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import TARGETS, integers, needs_mkl, product_graph, python

import stratagemm as sg
from stratagemm.runtime import threads

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("target", TARGETS)
def test_many_callers_of_one_module_each_get_their_own_result(target):
    graph = sg.Graph()
    x = graph.input("x", ("batch", 70, 70))
    graph.output("y", x @ x.mT @ x)
    module = sg.compile(graph, target)

    def call(seed):
        a = integers((seed % 3 + 1, 70, 70), "float32", seed)
        expected = a @ a.mT @ a
        for turn in range(150):
            if seed == 0:
                sg.set_num_threads(turn % 4 + 1)  # drops the programs that the others are running
            if not np.array_equal(module(a), expected):
                return False
        return True

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(8)))


def test_workers_that_fall_asleep_as_work_arrives_lose_none():
    sg.set_num_threads(4)
    a = integers((64, 16, 16), "float32")
    module, expected, out = sg.compile(product_graph(a, a)), a @ a, np.empty_like(a)
    for pause in np.random.default_rng(0).uniform(0, 3e-4, 5000):
        out[...] = 0
        assert np.array_equal(module(a, a, out=out), expected)
        end = time.perf_counter() + pause
        while time.perf_counter() < end:
            pass


def test_a_long_call_lets_other_python_threads_run():
    a, out = np.ones((2000, 2000), "f4"), np.zeros((2000, 2000), "f4")
    worker = threading.Thread(target=sg.matmul, args=(a, a), kwargs={"out": out})
    worker.start()
    seen = set()
    while worker.is_alive():
        seen.add((out[0, 0] > 0, out[-1, -1] == 2000))
    assert (True, False) in seen  # only true in the middle of the call


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("activity", ["idle", "running", "compiling"])
def test_parent_and_child_both_work_after_a_fork(activity, target):
    code = """
        import itertools, signal
        from support import integers, product_graph
        activity, target = sys.argv[1:]
        a = integers((4, 150, 150), "float32")
        expected, module, stop, wrong = a @ a, sg.compile(product_graph(a, a), target), False, []
        def compile_one(size):
            x = np.ones((size % 29 + 2, size // 29 + 2), "f4")
            return (sg.compile(product_graph(x, x.T))(x, x.T.copy()) == x.shape[1]).all()
        def busy():
            for size in itertools.takewhile(lambda _: not stop and activity != "idle", itertools.count()):
                right = compile_one(size) if activity == "compiling" else (module(a, a) == expected).all()
                if not right:
                    wrong.append(size)
        module(a, a)
        thread = threading.Thread(target=busy)
        thread.start()
        for turn in range(8):
            time.sleep(0.01)
            if (child := os.fork()) == 0:
                signal.alarm(30)
                os._exit(int(not (np.array_equal(module(a, a), expected) and compile_one(900 + turn))))
            assert os.waitpid(child, 0)[1] == 0
            assert np.array_equal(module(a, a), expected)
        stop = True
        thread.join()
        assert not wrong
        print("done")
    """
    assert python(code, activity, target, STRATAGEMM_CACHE_DIR="/dev/null/none") == "done\n"


@needs_mkl
def test_a_child_does_not_wait_for_the_threads_of_gnus_openmp():
    code = """
        import signal
        a = np.ones((300, 300), "f4")
        sg.matmul(a, a, target="llvm -libs=mkl")
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(int(sg.matmul(a, a, target="llvm -libs=mkl")[0, 0] != 300))
        print(os.wait()[1])
    """
    assert python(code, MKL_THREADING_LAYER="GNU", STRATAGEMM_NUM_THREADS=2) == "0\n"


@linux_only
def test_workers_start_only_for_large_jobs_and_sleep_when_idle():
    code = """
        count = lambda: len(os.listdir("/proc/self/task"))
        before, a = count(), np.ones((300, 300), "f4")
        sg.matmul(a[:4, :4], a[:4, :4])
        print(count() - before)
        sg.matmul(a, a)
        print(count() - before)
        time.sleep(0.3)
        workers = os.listdir("/proc/self/task")[1:]
        print({open(f"/proc/self/task/{task}/stat").read().split()[2] for task in workers})
        sys.stdout.flush()
        if os.fork() == 0:
            sg.matmul(a, a)
            print(count(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(code, STRATAGEMM_NUM_THREADS=3, OPENBLAS_NUM_THREADS=1).split() == ["0", "2", "{'S'}", "3"]


def test_the_interpreter_exits_cleanly_while_a_daemon_thread_multiplies():
    code = """
        a = np.ones((400, 400), "f4")
        sg.matmul(a, a)
        threading.Thread(target=lambda: [sg.matmul(a, a).size for _ in range(10**6)], daemon=True).start()
        time.sleep(0.05)
        print("done")
    """
    assert python(code) == "done\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "200000 100000\n"}, 2),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, 64),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "150000 100000\n"}, 2),
        (
            {
                "proc/self/cgroup": "4:memory:/x\n3:cpu,cpuacct:/docker/x\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
        ({}, 64),
    ],
)
def test_a_quota_on_a_large_host(files, expected, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in ("STRATAGEMM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert threads.default.__wrapped__(tmp_path)[0] == expected


@pytest.mark.parametrize(("ours", "openmp", "expected"), [("3", "5", 3), (" 3 ", "", 3), ("", "5,2", 5)])
def test_the_environment_sets_the_count(ours, openmp, expected):
    assert (
        int(python("print(sg.get_num_threads())", STRATAGEMM_NUM_THREADS=ours, OMP_NUM_THREADS=openmp))
        == expected
    )


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True, 10**6])
def test_bad_thread_counts(count):
    with pytest.raises(sg.ArgumentError, match="from 1 to 256"):
        sg.set_num_threads(count)


@pytest.mark.parametrize("target", TARGETS)
def test_forks_beside_calls_too_short_to_release_the_gil(target):
    code = """
        a = np.ones((4, 4), "f4")
        def busy():
            while True:
                sg.matmul(a, a, target=sys.argv[1])
        threading.Thread(target=busy, daemon=True).start()
        for _ in range(60):
            if (child := os.fork()) == 0:
                os._exit(0)
            os.waitpid(child, 0)
        print("done")
    """
    assert python(code, target, timeout=60) == "done\n"


def test_threads_that_make_their_first_calls_together_keep_their_code():
    code = """
        import gc
        from concurrent.futures import ThreadPoolExecutor
        start = threading.Barrier(6)
        def calls(dtype):
            x = np.ones((3, 3), dtype)
            start.wait()
            for _ in range(3):
                assert (sg.grouped_matmul([x], [x], out=[x.copy()])[0] == 3).all()
                assert (sg.matmul(x, x) == 3).all()
                gc.collect()
        with ThreadPoolExecutor(6) as pool:
            print(len(list(pool.map(calls, ["f4", "f8", "i4"] * 2))))
    """
    assert python(code) == "6\n"
