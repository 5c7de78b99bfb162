import contextlib
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from instructions import SPILL, hottest_loop
from support import DTYPES, GENERATED, assert_close, check_exact, normals, product_graph, traced

import stratagemm as sg
from stratagemm.core import cpus
from stratagemm.graph import reference

parse = sg.Target.parse


@pytest.mark.parametrize(
    "spelling",
    [
        "llvm -libs=mkl,cblas -mcpu=znver3 -num-cores=2",
        "  llvm\t--libs=mkl,cblas\r\n--mcpu=znver3\u00a0--num-cores 2 ",
        "llvm -libs 'mkl,cblas' -mcpu=\"znver3\" -num_cores=2 -keys=cpu -device=x -model='a b'",
        "LLVM -libs = MKL, CBLAS -mcpu=ZnVer3 -num-cores=2",
        '{"kind": "llvm", "libs": ["mkl", "cblas"], "mcpu": "znver3", "num-cores": 2}',
        {"kind": "llvm", "libs": ["mkl", "cblas"], "mcpu": "znver3", "num_cores": 2},
    ],
)
def test_spellings_of_one_target(spelling):
    target = parse(spelling)
    assert (target.kind, target.libs, target.cpu.name, target.num_cores) == (
        "llvm",
        ("mkl", "cblas"),
        "znver3",
        2,
    )
    assert parse(str(target)) == target


def test_bare_llvm_is_this_cpu():
    assert parse("llvm").cpu == parse("llvm -mcpu=native").cpu == cpus.host()


def test_features_bring_and_take_those_that_go_with_them():
    assert {"avx", "fma"} & set(parse("llvm -mcpu=x86-64 -mattr=+avx2,-fma,+bmi2").cpu.features) == {"avx"}
    assert parse("llvm -mcpu=znver4 -mattr -avx").cpu.features[-1] == "sse4.2"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("", "unknown target kind"),
        ("lvm", "Did you mean 'llvm'"),
        ("llvm -lib=mkl", "Did you mean '-libs'"),
        ("llvm -libs=cublas", "Valid: cblas, mkl"),
        ("llvm -libs=mkl -libs=cblas", "twice"),
        ("llvm -libs=mkl,mkl", "twice"),
        ('{"kind": "llvm", "libs": [], "libs": []}', "twice"),
        ("llvm -libs", "needs a value"),
        ("llvm mkl", "expected an option"),
        ("llvm -libs='mkl", "cannot read"),
        ("llvm -mcpu=zenver3", "znver3"),
        ("llvm -mcpu=haswell -mattr=+avx3", "unknown x86_64 feature"),
        ("llvm -mcpu=haswell -mattr=-sse2", "cannot be turned off"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=haswell", "unknown aarch64 CPU"),
        ("llvm -mtriple=i386-linux-gnu", "unknown architecture"),
        ("llvm -mtriple=x86_64-pc-windows-msvc", "unknown system"),
        ("llvm -num-cores=0", "from 1 to 256"),
        ("llvm -opt-level=fast", "from 0 to 3"),
        ("llvm -arch=sm_90", "unknown llvm option"),
        ("cuda -arch=90", "sm_90"),
        ('{"kind": ', "not valid JSON"),
        ('{"a":' + "[" * 9000, "not valid JSON"),
        ("llvm " * 5000, "limit"),
        (None, "a target is a string"),
    ],
    ids=lambda text: str(text)[:40],
)
def test_bad_targets_say_what_is_valid(target, message):
    with pytest.raises(sg.TargetError, match=message):
        parse(target)


@given(
    st.lists(st.sampled_from([*"-=, '\"+{}[]:\\", "llvm", "libs", "mkl", "mcpu", "mattr", "mtriple", "avx"]))
)
def test_any_text_parses_or_raises_our_error(words):
    with contextlib.suppress(sg.TargetError):
        assert parse("llvm " + "".join(words)).kind == "llvm"


A = np.ones((2, 256, 256), "f4")


@pytest.mark.parametrize(
    ("options", "instruction"),
    [
        ("-mcpu=x86-64", r"mulps\s.*xmm"),
        ("-mcpu=haswell", r"vfmadd\d+ps\s.*ymm"),
        ("-mcpu=skylake-avx512", r"vfmadd\d+ps\s.*zmm"),
        ("-mcpu=znver4", r"vfmadd\d+ps\s.*zmm"),
        ("-mtriple=aarch64-linux-gnu -mcpu=neoverse-n1", r"fmla\s+v\d+\.4s"),
        ("-mtriple=arm64-apple-darwin -mcpu=apple-m1", r"fmla\.4s"),
    ],
)
@pytest.mark.parametrize("named", [False, True])
def test_each_instruction_set_gets_full_width_inner_loops_with_no_spills(options, instruction, named):
    assembly = sg.compile(product_graph(A, A, named), f"llvm {options}", force={"c": GENERATED[-1]}).source(
        "asm"
    )
    hottest = hottest_loop(assembly, instruction)
    assert len(re.findall(instruction, hottest)) >= 8
    assert not re.search(SPILL, hottest)


def test_zen_4_takes_a_short_last_vector_in_one_turn():
    a, b = np.ones((2, 64, 64), "f4"), np.ones((2, 64, 40), "f4")
    hottest = hottest_loop(sg.compile(product_graph(a, b), "llvm -mcpu=znver4").source("asm"), "vfmadd")
    assert len(re.findall("vfmadd.*zmm", hottest)) == 2 * len(re.findall("vfmadd.*ymm", hottest)) > 0
    assert not re.search(SPILL, hottest)


def test_llvm_knows_every_cpu_that_we_accept(capfd):
    a = np.ones((2, 2), "f4")
    for architecture, models in cpus.MODELS.items():
        for name in models:
            assert sg.compile(
                product_graph(a, a), f"llvm -mtriple={architecture}-linux-gnu -mcpu={name}"
            ).source("asm")
    assert capfd.readouterr().err == ""


def test_code_for_another_cpu_can_be_read_but_not_called():
    other = "aarch64" if cpus.host().architecture == "x86_64" else "x86_64"
    target = f"llvm -mtriple={other}-linux-gnu"
    with pytest.raises(sg.UnavailableError, match=f"built for {other}"):
        sg.compile(product_graph(A, A), target)(A, A)
    with pytest.raises(sg.UnavailableError, match=f"built for {other}"):
        sg.matmul(A, A, target=target)


def test_a_missing_feature_is_named(monkeypatch):
    monkeypatch.setattr(cpus, "host", lambda: cpus.model("x86_64-unknown-linux-gnu", "haswell"))
    assert "lacks avx512f" in parse("llvm -mcpu=skylake-avx512").cpu.missing_here()


def layer(x, mask):
    weights = normals((4, 24, 24), x.dtype) / 5
    q, k, v = ((x @ w + w[0]).reshape(2, -1, 2, 12).swapaxes(1, 2) for w in weights[:3])
    mixed = sg.attention(q, k, v, mask, causal=True).swapaxes(1, 2).reshape(x.shape)
    return sg.softmax(sg.layer_norm(sg.gelu(mixed @ weights[3]) + x), 1).max(-1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_whole_layer_on_each_instruction_set(dtype, shaped_for):
    for length in (1, 71):
        arrays = normals((2, length, 24), dtype), normals((length, length), dtype) > -1
        graph = traced(layer, *arrays)
        assert_close(sg.compile(graph, shaped_for)(*arrays), reference.run(graph, *arrays)[0], 100)


@pytest.mark.parametrize("target", ["llvm -mcpu=neoverse-n1", "llvm -mcpu=sapphirerapids"])
def test_a_whole_layer_compiles_for_other_cpus(target):
    assembly = sg.compile(traced(layer, np.ones((2, 40, 24), "f4"), np.ones(40, bool)), target).source("asm")
    assert re.search(r"fmla\s+v\d+\.4s|vfmadd\d+ps\s.*zmm", assembly)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_tiling_of_each_instruction_set_is_right(dtype, shaped_for):
    rows, small, direct, blocked = GENERATED
    plain, transposed = ("c",) * 3, ("c", "transposed", "c")
    for name, shape, layouts, named in [
        (small, (3, 2, 5, 3), transposed, False),
        (rows, (2, 3, 7, 101), transposed, False),
        (rows, (1, 2, 201, 67), plain, False),
        (direct, (2, 13, 23, 11), plain, False),
        (blocked, (1, 17, 87, 23), ("transposed", "transposed", "c"), True),
    ]:
        assert check_exact(name, shape, dtype, layouts, named, target=shaped_for)


@pytest.mark.parametrize("level", range(4))
def test_every_opt_level(level):
    assert check_exact(GENERATED[-1], (2, 7, 19, 9), "complex64", target=f"llvm -opt-level={level}")
