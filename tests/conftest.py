import ctypes.util
import os
import shutil
import sys

import hypothesis
import pytest
from instructions import portable
from support import STAND_IN

import stratagemm as sg
from stratagemm.codegen import machine
from stratagemm.core import cpus, target
from stratagemm.frontends.eager import dispatch
from stratagemm.runtime import loader
from stratagemm.strategy import table

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items if STAND_IN else ():
        item.add_marker(pytest.mark.filterwarnings("ignore::stratagemm.UnusedLibraryWarning"))
        if item.get_closest_marker("cpu_only"):
            item.add_marker(pytest.mark.skip("it is about the CPU's kernels"))


@pytest.fixture(scope="session", autouse=True)
def _other_target(request):
    if STAND_IN:
        request.getfixturevalue("any_gpu")
        read = target._read
        target._read = lambda description: read(STAND_IN if description == "llvm" else description)
        target._parsed_text.cache_clear()
        for name in ("blas", "grouped_matmul"):  # they are imported late, and would take up the new default
            getattr(sg, name)
        dispatch.DEFAULT_TARGET = "".join(dispatch.DEFAULT_TARGET)  # equal, and yet not the default itself


@pytest.fixture(scope="session")
def any_gpu(tmp_path_factory):
    """None on a real one. Otherwise it is the simulator, which then stays for the rest of the process."""
    if ctypes.util.find_library("cuda"):
        return None
    if not (sys.platform == "linux" and shutil.which("ld") and {"f16c", "neon"} & set(cpus.host().features)):
        pytest.skip("there is no GPU, and its simulator needs Linux, ld and float16 instructions")
    from simulator import driver, libraries

    gpu, folder = driver.GPU(), tmp_path_factory.mktemp("simulator")
    gpu.install(folder)
    for name in ("cublas", "cudnn"):
        table.library(name).places = [getattr(libraries.Library(gpu), name)(folder)].copy
    return gpu


@pytest.fixture
def simulated(any_gpu):
    return any_gpu or pytest.skip("this machine has a real driver, so it cannot have a simulated one")


@pytest.fixture
def real_gpu(any_gpu):
    if any_gpu:
        pytest.skip("there is no NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["STRATAGEMM_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def _default_threads():
    yield
    sg.set_num_threads(None)


@pytest.fixture(params=["x86-64", "sandybridge", "znver3", "alderlake", "znver4", "apple-m1"])
def shaped_for(request, monkeypatch, tmp_path):
    """Kernels for this target are shaped for its CPU, and compiled for this one, to narrower vectors."""
    if STAND_IN:
        pytest.skip("it is about the CPU's kernels")
    here, object_code, loaded_code = cpus.host(), machine.object_code, machine.LoadedCode

    def for_here(ir, _, opt_level):
        return object_code(f'target triple = "{here.triple}"\n{portable(ir)}', here, opt_level)

    monkeypatch.setenv("STRATAGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(loader, "_loaded", {})
    monkeypatch.setattr(machine, "object_code", for_here)
    monkeypatch.setattr(machine, "LoadedCode", lambda code, _: loaded_code(code, here))
    monkeypatch.setattr(cpus.CPU, "missing_here", lambda _: None)
    return f"llvm -mcpu={request.param} -opt-level=1"
