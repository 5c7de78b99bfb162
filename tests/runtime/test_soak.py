"""Long mixed use, Ctrl-C and a lack of memory. Each scenario runs in an interpreter of its own."""

import contextlib
import faulthandler
import gc
import importlib
import itertools
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import product_graph, python, traced

import stratagemm as sg
from stratagemm.codegen import machine
from stratagemm.core import cpus
from stratagemm.runtime import cache

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"), pytest.mark.cpu_only]

SECONDS = float(os.environ.get("SOAK_SECONDS", 6))
PATIENCE = 120  # seconds, after which a wait counts as a hang
THREADS, MIB = 8, 2**20
NO_CACHE = "/dev/null/none"


def numbers(rng, *shape):
    return rng.integers(-3, 4, shape).astype("float32")


def times(a, b):
    """Through integers: NumPy's own BLAS is not safe beside a fork."""
    return (a.astype(int) @ b.astype(int)).astype("float32")


def same(result, expected):
    np.testing.assert_array_equal(result, expected, strict=True)


def compile_afresh(rng):
    m, n, k = rng.integers(1, 24, 3)
    a, b = numbers(rng, 2, m, k), numbers(rng, k, n)
    same(sg.compile(traced(lambda x: sg.relu(x @ b), a))(a), np.maximum(times(a, b), 0))


def in_child(function):
    if (child := os.fork()) == 0:
        status = 1
        try:
            faulthandler.register(signal.SIGALRM, chain=True)
            signal.alarm(PATIENCE // 2)
            function()
            status = 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


class Mix:
    def __init__(self, folder):
        self.folder, self.w = Path(folder), numbers(np.random.default_rng(0), 48, 40)
        x = np.ones((64, 16, 48), "float32")
        self.static = sg.compile(traced(lambda x: x @ x.mT @ x, x))
        self.named = sg.compile(traced(lambda x: sg.relu(x @ self.w), x, names={64: "batch", 16: "rows"}))
        self.jitted = sg.jit(lambda f, p: f @ p @ f.mT + p)
        self.calls = [getattr(self, name) for name in vars(Mix) if name.startswith("call_")]

    def call_static(self, rng):
        x = numbers(rng, 64, 16, 48)
        same(self.static(x, out=np.empty_like(x)), times(times(x, x.mT), x))

    def call_named(self, rng, module=None):
        x = numbers(rng, *rng.integers(1, (8, 100)), 48)
        same((module or self.named)(x), np.maximum(times(x, self.w), 0))

    def call_operator(self, rng, target="llvm"):
        m, n, k = rng.integers(33, 120, 3)
        a, b = numbers(rng, 2, m, k), numbers(rng, 2, k, n)
        same(sg.matmul(a, b, target=target), times(a, b))

    def call_library(self, rng):
        self.call_operator(rng, "llvm -libs=cblas")

    def call_jit(self, rng):
        f, p = numbers(rng, 2, 100 * rng.integers(1, 4), 6, 6)
        same(self.jitted(f, p), times(times(f, p), f.mT) + p)

    def call_grouped(self, rng):
        sizes = rng.integers(1, 70, (rng.integers(1, 9), 3))
        a, b = [numbers(rng, m, k) for m, _, k in sizes], [numbers(rng, k, n) for _, n, k in sizes]
        for result, x, y in zip(sg.grouped_matmul(a, b), a, b, strict=True):
            same(result, times(x, y))

    def call_blas(self, rng):
        a = numbers(rng, 3, *rng.integers(33, 70, 2))
        same(sg.blas.syrk_batch(a, alpha=2), np.tril(2 * times(a, a.mT)))

    def call_einsum(self, rng):
        a, b = numbers(rng, 2, 3, 3, 64 * rng.integers(1, 5))
        same(sg.einsum("ijb,jkb->ikb", a, b), np.einsum("ijb,jkb->ikb", a, b))

    def save_and_load(self, rng):
        path = self.folder / f"{threading.get_ident()}.sg"
        self.named.save(path)
        self.call_named(rng, sg.load(path))

    def fork(self, rng):
        in_child(lambda: [call(rng) for call in (self.call_static, self.call_library, compile_afresh)])

    def run(self, rng, end):
        """Gives the count of turns. Each turn does everything, so that no thread can miss a kind of call."""
        turns = 0
        while not turns or time.monotonic() < end:
            for task in rng.permutation([*self.calls * 6, compile_afresh, self.save_and_load, self.fork]):
                task(rng)
            turns += 1
        return turns


def memory(field):
    """Field 0 is the address space, and 1 what is resident."""
    return int(Path("/proc/self/statm").read_text().split()[field]) * resource.getpagesize()


def soak(folder):
    mix, generators = Mix(folder), np.random.default_rng(0).spawn(THREADS)
    with ThreadPoolExecutor(THREADS) as pool:
        for _half in range(2):
            faulthandler.dump_traceback_later(SECONDS / 2 + PATIENCE, exit=True)
            turns = sum(pool.map(mix.run, generators, [time.monotonic() + SECONDS / 2] * THREADS))
            gc.collect()
            print(turns, memory(1), len(Path("/proc/self/maps").read_text().splitlines()))


def scenario(function, *arguments, timeout=2 * PATIENCE, **environment):
    code = f"from runtime import test_soak; test_soak.{function.__name__}(*sys.argv[1:])"
    return python(code, *map(str, arguments), timeout=timeout, **environment)


def test_mixed_calls_compiles_and_forks_stay_right_and_leave_memory_flat(tmp_path):
    printed = scenario(soak, tmp_path, timeout=SECONDS + 3 * PATIENCE, STRATAGEMM_NUM_THREADS=3)
    print("turns, resident bytes and mappings after each half:", printed, sep="\n")
    (_, resident, mappings), (_, later_resident, later_mappings) = (
        map(int, line.split()) for line in printed.splitlines()
    )
    # The margins do not grow with the run. They cover caches that fill and empty, and each thread's malloc.
    assert later_resident - resident < 32 * MIB
    assert later_mappings - mappings < 100


def check_usable(rng):
    """Also from another thread and a child, which would wait for a lock that this thread had kept."""
    compile_afresh(rng)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(compile_afresh, rng).result()
        pool.submit(in_child, lambda: compile_afresh(rng)).result()


def interrupt(action, delay):
    """Repeats the action until SIGINT comes. Gives the error, unless Python dropped it in a finaliser."""
    timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        while timer.is_alive():
            action()
    except KeyboardInterrupt as error:
        return error
    return None


def interrupted(activity, folder):
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    sys.setswitchinterval(1e-5)
    rng = np.random.default_rng(0)
    a = numbers(rng, 600, 600)
    expected = a @ a

    def call():
        same(sg.matmul(a, a), expected)

    def import_model():
        same(
            sg.compile(sg.from_onnx(Path(folder) / "model.onnx"))(np.eye(40, dtype="f4")),
            np.eye(40, dtype="f4"),
        )

    action = {"compile": lambda: compile_afresh(rng), "call": call, "import": import_model}[activity]
    action()
    # An interactive session keeps the last error, and with it every frame that it passed through.
    errors = [interrupt(action, delay) for delay in rng.uniform(0.002, 0.02, 40)]
    assert any(errors)
    action()
    check_usable(rng)
    print("usable")


@pytest.mark.parametrize("activity", ["compile", "call", "import"])
def test_ctrl_c_leaves_the_process_usable(activity, tmp_path):
    import onnx

    signature = "(float[40,40] x) => (float[40,40] y) { t = MatMul(x, w) u = Relu(t) y = MatMul(u, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {signature}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(40, dtype="f4"), "w"))
    onnx.save(model, tmp_path / "model.onnx")
    cache = NO_CACHE if activity == "compile" else tmp_path
    assert scenario(interrupted, activity, tmp_path, STRATAGEMM_CACHE_DIR=cache) == "usable\n"


def timed_out():
    """By a handler that raises, as `signal.alarm` is used. Its error is an OSError."""
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    rng, raised, caught, dropped = np.random.default_rng(0), [], [], []
    sys.unraisablehook = dropped.append  # as within any finaliser
    importlib.import_module("numpy.testing")  # `same` would load it later, and an import swallows an OSError

    def handler(*_):
        raised.append(TimeoutError())
        raise raised[-1]

    signal.signal(signal.SIGALRM, handler)
    for delay in rng.uniform(0.0005, 0.02, 150):
        count = len(raised)
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            while len(raised) == count:
                compile_afresh(rng)
        except TimeoutError as error:
            caught.append(error)
    assert len(caught) + len(dropped) == len(raised) == 150
    check_usable(rng)
    print("usable")


@pytest.mark.parametrize("cached", [False, True])
def test_a_timeout_during_compiles_comes_through_and_leaves_the_process_usable(cached, tmp_path):
    assert scenario(timed_out, STRATAGEMM_CACHE_DIR=tmp_path if cached else NO_CACHE) == "usable\n"


def timed_out_in_the_cache():
    """`pathlib` takes a `TimeoutError` for the system's answer, in a few lines that a timer seldom hits."""
    caught = []

    def handler(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, handler)
    for place in itertools.count():
        events = itertools.count()

        def watch(frame, event, _argument):
            if event == "c_return" and "signal" not in frame.f_code.co_filename and next(events) == place:
                signal.raise_signal(signal.SIGALRM)

        try:
            sys.setprofile(watch)
            cache.write("0" * 64, b"code")
            sys.setprofile(None)
        except TimeoutError:
            sys.setprofile(None)
            caught.append(place)
        if next(events) <= place:
            break
    assert caught == list(range(place))
    assert place > 30
    print(cache.read("0" * 64))


def test_a_timeout_all_through_a_write_to_the_cache(tmp_path):
    assert scenario(timed_out_in_the_cache, STRATAGEMM_CACHE_DIR=tmp_path) == "b'code'\n"


def interrupted_everywhere(name):
    """A timer seldom hits the few lines of llvmlite where it matters, so this steps through its calls."""
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    number = signal.Signals[name]
    signal.signal(number, signal.default_int_handler)
    stride = 1 if SECONDS >= 60 else 5
    cpu, errors, dropped = cpus.host(), [], []
    sys.unraisablehook = lambda report: dropped.append(report.exc_type)

    def job():
        code = machine.object_code("define i64 @kernel() {\n ret i64 1\n}", cpu, 0)
        assert machine.LoadedCode(code, cpu).address("kernel")

    with ThreadPoolExecutor(1) as other:
        for turn in itertools.count():
            place, events = turn * stride, itertools.count()

            def watch(_frame, event, _argument):
                if event in ("call", "c_return") and next(events) == place:
                    signal.raise_signal(number)

            other.submit(job).result()
            try:
                sys.setprofile(watch)
                job()
                sys.setprofile(None)
            except KeyboardInterrupt as error:
                sys.setprofile(None)
                errors.append(error)
            if next(events) <= place:
                break
    assert len(errors) + dropped.count(KeyboardInterrupt) == turn > 30
    assert signal.getsignal(number) is signal.default_int_handler
    print("usable")


@pytest.mark.parametrize("name", ["SIGINT", "SIGALRM"])
def test_a_signal_all_through_a_job_for_llvm(name):
    assert scenario(interrupted_everywhere, name) == "usable\n"


@contextlib.contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (memory(0) + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def starved(activity):
    """The large arrays take 64 MiB each. LLVM needs little, but would abort without it."""
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    rng, x = np.random.default_rng(0), np.ones((4096, 1), "float32")
    weights = np.ones((4096, 4096), "float32")
    layer = traced(lambda row: row @ weights, x.T)
    chain, outer = sg.compile(traced(lambda x: x @ x.T @ x, x)), sg.compile(product_graph(x, x.T))
    action, expected = {
        "result": (lambda: outer(x, x.T), 1),
        "intermediate": (lambda: chain(x), 4096),
        "group": (lambda: sg.grouped_matmul([x], [x.T])[0], 1),
        "compile": (lambda: sg.compile(layer)(x.T), 4096),
        "llvm": (lambda: sg.compile(product_graph(x.T, x))(x.T, x), 4096),
    }[activity]
    with room_for(MIB if activity == "llvm" else 48 * MIB), pytest.raises(sg.OutOfMemoryError):
        action()
    assert (action() == expected).all()
    check_usable(rng)
    print("usable")


@pytest.mark.parametrize("activity", ["result", "intermediate", "group", "compile", "llvm"])
def test_running_out_of_memory_leaves_the_process_usable(activity):
    assert scenario(starved, activity, STRATAGEMM_NUM_THREADS=2) == "usable\n"
