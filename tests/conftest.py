import os

import hypothesis
import pytest
from instructions import portable

import stratagemm as sg
from stratagemm.codegen import machine
from stratagemm.core import cpus
from stratagemm.runtime import loader

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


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
    here, object_code, loaded_code = cpus.host(), machine.object_code, machine.LoadedCode

    def for_here(ir, _, opt_level):
        return object_code(f'target triple = "{here.triple}"\n{portable(ir)}', here, opt_level)

    monkeypatch.setenv("STRATAGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(loader, "_loaded", {})
    monkeypatch.setattr(machine, "object_code", for_here)
    monkeypatch.setattr(machine, "LoadedCode", lambda code, _: loaded_code(code, here))
    monkeypatch.setattr(cpus.CPU, "missing_here", lambda _: None)
    return f"llvm -mcpu={request.param} -opt-level=1"
