"""Modules in files and in pickles."""

import hashlib
import io
import json
import os
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, TARGETS, assert_close, command, integers, normals, python, traced

import stratagemm as sg
from stratagemm.core import cpus
from stratagemm.lowering.saving import container

SAVED = ROOT / "tests/saved"
X, IDS = np.cos(np.arange(5 * 16, dtype="f4")).reshape(5, 16), np.array([0, 2, 2, 5])


def everything(x, ids):
    """It has every op of version 1 that is not pointwise. `tests/saved` holds it, so it must not change."""
    w = np.sin(np.arange(16 * 16, dtype="f4")).reshape(16, 16)
    rows, square = x.shape[0], sg.einsum("ij,ik->jk", x, x)
    heads = (x @ w).reshape(rows, 2, 8).transpose(1, 0, 2)
    parts = [
        sg.attention(heads, heads, heads, x[:, 0] > -0.9, causal=True).sum((0, 2)),
        sg.rms_norm(sg.layer_norm(x @ sg.quantize_int4(w, 8, symmetric=False))).max(1),
        sg.cumsum(sg.softmax(x @ sg.pack(w.astype("bfloat16"))), 0)[::-1, 3],
        sg.segment_matmul(x, w.reshape(2, 16, 8), ids[1:]).mean(1) * rows,
        sg.take(x[:, 1], ids[:2], 0) + sg.einsum("ii->i", square)[:2],
        sg.grouped_matmul([x[: rows // 2]], [w])[0][:, 0],
        x.graph.range(0, rows // 2, 1).astype("f4"),
        sg.blas.trsm_batch(square / 40, square, unit_diagonal=True)[5],
        sg.blas.dgmm_batch(sg.blas.gemmt(sg.blas.syrk_batch(x.T), w, square, beta=2), x[0])[:, 1],
        sg.blas.axpby(
            sg.blas.axpy_batch(sg.blas.gemv_batch(w, x[0]), x[1]), sg.blas.copy_batch(x[2], x[3]), beta=3
        ),
        sg.einsum("ij,jk,kl->il", sg.broadcast_to(x[0], (2, 16)), w, w[:, :3])[1],
    ]
    return sg.concat(parts), x.astype("float8_e4m3fn")


GRAPH = traced(everything, X, IDS, names={5: "rows"})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "module.sgm"


def same(module, other, *inputs):
    return all(a.tobytes() == b.tobytes() for a, b in zip(module(*inputs), other(*inputs), strict=True))


@pytest.mark.parametrize("target", TARGETS)
def test_a_module_comes_back_with_the_same_choices_and_bits(target, path):
    module = sg.compile(GRAPH, target, force={"attention": "attention.llvm.strips"})
    module.save(path)
    for other in (sg.load(path), pickle.loads(pickle.dumps(module))):
        assert (repr(other), other.explain().to_dict()) == (repr(module), module.explain().to_dict())
        assert same(other, module, X, IDS)
        assert same(other, module, np.tile(X, (3, 1)), IDS)
        with pytest.raises(sg.ShapeError, match="index 3 is outside"):
            other(X[:3], IDS)


@pytest.mark.parametrize("version", range(1, container.VERSION + 1))
def test_a_file_of_each_format_version_opens_whole(version, monkeypatch):
    file = SAVED / f"version{version}.sgm"
    assert file.read_bytes()[8] == version
    for result, expected in zip(sg.load(file)(X, IDS), sg.compile(GRAPH)(X, IDS), strict=True):
        assert_close(result.astype("f4"), expected.astype("f4"), 1000)
    tuned_for = sg.load(file, "llvm -mcpu=znver3").explain(rows=5)
    assert all(node.candidates[0].seconds for node in tuned_for.nodes if node.op == "batch_matmul")


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex64", "int8", "int4"])
def test_weights_that_are_held_only_packed_are_saved_whole(dtype, path):
    x, w = integers((3, 301), "float32" if dtype == "int4" else dtype), integers((257, 301), dtype)
    module = sg.compile(traced(lambda x: sg.dense(x, w), x))
    assert module.explain().nodes[0].chosen.endswith("packed")
    module.save(path)
    np.testing.assert_array_equal(sg.load(path, "llvm -opt-level=1")(x), sg.dense(x, w))
    assert path.stat().st_size < w.nbytes / (2 if dtype == "int4" else 1) + 2000


def test_loaded_weights_are_held_once(path):
    table, weights = normals((2**14, 64), "float32"), normals((64, 2**14), "float32")
    sg.compile(traced(lambda ids: sg.take(table, ids, 0) @ weights, IDS)).save(path)
    sg.load(path)
    tracemalloc.start()
    module = sg.load(path)
    held, _ = tracemalloc.get_traced_memory()[0], tracemalloc.stop()
    assert held < table.nbytes * 1.25  # the packed weights are not on Python's heap
    assert_close(module(IDS), table[IDS] @ weights)


def test_a_loaded_module_does_not_depend_on_its_file(path):
    code = """
        from support import traced
        x, path = np.ones((3, 300), "f"), sys.argv[1]

        def save(scale, name):
            w, bias = np.full((300, 300), scale, "f"), np.full((2000, 1, 300), scale, "f")
            sg.compile(traced(lambda x: x @ w + bias, x, names={3: "rows"})).save(name)

        save(1, path), save(2, path + ".new")
        module = sg.load(path)
        for data in (open(path + ".new", "rb").read(), b""):
            with open(path, "wb") as file:
                file.write(data)
            assert (module(x[: 1 + bool(data)]) == 301).all()
        module.save(path)
        print(sg.load(path)(x).max())
    """
    assert python(code, str(path)) == "301.0\n"


def test_a_file_runs_on_an_older_cpu_and_drops_what_was_tuned_for_another(path, monkeypatch):
    a = integers((4, 24, 24), "float32")
    oldest = cpus.model(cpus.host().triple, cpus.GENERIC[cpus.host().architecture])
    module = sg.compile(traced(lambda a: a @ a, a), "llvm -mcpu=native -num-cores=1", tune=True)
    module.save(path)
    assert sg.load(path).explain().to_dict() == module.explain().to_dict()
    sg.compile(traced(lambda a: a @ a, a), "llvm -mcpu=sapphirerapids -num-cores=1").save(
        other := path.with_name("b")
    )
    monkeypatch.setattr(cpus, "host", lambda: oldest)
    monkeypatch.setattr(sg.core.target, "_parsed_text", sg.Target._parsed)
    for module in map(sg.load, (other, path)):
        assert (module.target.cpu, module.target.num_cores) == (oldest, 1)
        np.testing.assert_array_equal(module(a), a @ a)
    assert "tuned for another machine" in str(module.explain())


def test_a_damaged_file_is_refused_by_name(path):
    sg.compile(GRAPH).save(path)
    data = path.read_bytes()

    def flipped(at):
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    for changed, cause in (
        (b"", "is empty"),
        (b"PK\3\4" + data, "is not a stratagemm module"),
        *((data[:size], "is truncated") for size in (3, 20, 100, len(data) - 1)),
        *((flipped(at), "has been altered") for at in (8, 16, 100, len(data) - 99, len(data) - 1)),
        (data + b"\n", "has been altered"),
        (data[:8] + struct.pack("<Q", 2) + data[16:], "has format version 2.*Upgrade"),
    ):
        path.unlink()
        path.write_bytes(changed)
        with pytest.raises(sg.FileError, match=f"module.sgm {cause}"):
            sg.load(path)
    for bad, cause in ((path.with_name("absent"), "No such file"), (path.parent, "Is a directory")):
        with pytest.raises(sg.FileError, match=cause):
            sg.load(bad)


def test_a_failed_save_leaves_the_old_file_whole(path):
    code = """
    import resource, signal
    from lowering.test_saving import GRAPH
    module = sg.compile(GRAPH)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    try:
        module.save(sys.argv[1])
    except sg.FileError as error:
        print(error)
    """
    path.write_bytes(b"old")
    assert "cannot write" in python(code, path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


def test_a_save_follows_a_link_and_keeps_the_files_mode(path):
    path.write_bytes(b"old")
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    sg.compile(GRAPH).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, sg.load(path).target.kind) == (
        True,
        0o600,
        "llvm",
    )
    with pytest.raises(sg.FileError, match="not a regular file"):
        sg.load(path).save(os.devnull)


def test_names_stay_text(path):
    names, graph = ["</script>", 'a"b\n', "\udc80\x1b[2J"], sg.Graph()
    graph.output(names[1], graph.input(names[0], (2, 2)) @ graph.input(names[2], (2, 2)))
    sg.compile(graph).save(path)
    module = sg.load(path)
    assert [*module.inputs, *module.outputs] == [names[0], names[2], names[1]]
    profile = module.profile(*np.ones((2, 2, 2), "f4"))
    for text in (str(profile), str(module.explain()), command("run", str(path), "--profile").stdout):
        assert repr(names[1]) in text
        assert "\x1b" not in text
    assert "</script>" not in profile.html()


def leaves(tree):
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(item, dict | list):
            yield from leaves(item)


def rewritten(data, change):
    """With a changed header, and a checksum that is right for it."""
    (size,) = struct.unpack_from("<Q", data, 16)
    header = json.loads(data[32 : 32 + size])
    change(header)
    text, arrays = json.dumps(header).encode(), data[32 + size + -(32 + size) % 64 : -32]
    padding = bytes(-(32 + len(text)) % 64)
    body = (
        data[:16] + struct.pack("<QQ", len(text), 64 + len(text + padding + arrays)) + text + padding + arrays
    )
    return body + hashlib.sha256(body).digest()


STRANGERS = [
    None,
    True,
    -1,
    0,
    1,
    2,
    3,
    17,
    2**40,
    2**70,
    0.5,
    "",
    "rows",
    "int8",
    "float64",
    "add",
    [],
    [0],
    {},
]


@settings(max_examples=150)
@given(st.randoms(use_true_random=False))
def test_a_forged_header_gives_a_module_or_one_of_our_errors(random):
    def change(header):
        holder, key = random.choice([*leaves(header)])
        holder[key] = random.choice(STRANGERS)

    try:
        sg.lowering.module._unpickle(rewritten((SAVED / "version1.sgm").read_bytes(), change))(X, IDS)
    except sg.Error as error:
        assert str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("op", "change"),
    [
        ("batch_matmul", lambda node: node["shape"].__setitem__(-1, 4096)),
        ("slice", lambda node: node["attributes"]["starts"].__setitem__(-1, 4096)),
        ("gather", lambda node: node.update(dtype="float64")),
        ("concat", lambda node: node.update(shape=[3])),
    ],
)
def test_a_forged_shape_never_reaches_a_kernel(op, change):
    def forge(header):
        change(next(node for node in header["nodes"] if node["op"] == op))

    with pytest.raises(sg.Error, match=r"breaks its op's rules|must be equal"):
        sg.lowering.module._unpickle(rewritten((SAVED / "version1.sgm").read_bytes(), forge))(X, IDS)


def test_slices_of_slices_of_a_named_axis_load():
    graph = sg.Graph()
    x = graph.input("x", ("sequence_length", 16))
    graph.output("y", x[-100:][-100:][-100:][-100:])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(sg.compile(graph)))(X), X)


def test_the_command_line_replaces_only_files_of_the_kind_that_it_writes(path):
    sg.compile(traced(sg.matmul, X.T, X)).save(path)
    (weights := path.with_name("model.onnx.data")).write_bytes(b"precious")
    before = path.read_bytes()
    for *arguments, victim in (
        ("run", "--output", path),
        ("explain", "--html", path),
        ("compile", "-o", weights),
    ):
        done = command(arguments[0], str(path), arguments[1], str(victim))
        assert (done.returncode, "another kind of file" in done.stderr) == (1, True)
    assert (path.read_bytes(), weights.read_bytes()) == (before, b"precious")
    for arguments in (
        ("run", "--output", "y.npz"),
        ("run", "--html", "y.html"),
        ("compile", "-o", path.name),
    ) * 2:
        assert not command(
            arguments[0], str(path), arguments[1], str(path.with_name(arguments[2]))
        ).returncode


def test_run_replaces_neither_another_archive_nor_a_page_nor_its_input(path):
    sg.compile(traced(sg.negative, X)).save(path)
    with zipfile.ZipFile(archive := path.with_name("model.pt"), "w") as file:
        file.writestr("model/data.pkl", "precious")
    (page := path.with_name("index.html")).write_text("<!DOCTYPE html>\n<title>Mine</title>")
    np.savez(inputs := path.with_name("inputs.npz"), x0=X)
    (link := path.with_name("link.npz")).symlink_to(inputs)
    np.savez(weights := path.with_name("weights.npz"), w=X)
    for option, victim in (("--html", page), *(("--output", x) for x in (archive, inputs, link, weights))):
        before = victim.read_bytes()
        done = command("run", str(path), "--input", str(inputs), option, str(victim))
        assert (done.returncode, "would replace" in done.stderr, victim.read_bytes()) == (1, True, before)


def test_run_names_a_damaged_input(path):
    sg.compile(traced(sg.negative, X)).save(path)
    np.savez_compressed(archive := io.BytesIO(), x0=X)
    np.save(array := io.BytesIO(), X)
    with zipfile.ZipFile(other := io.BytesIO(), "w") as file:
        file.writestr("x0", "text")
    shape, whole = repr(X.shape).encode(), archive.getvalue()
    damaged = {
        "{}": [whole[:60] + bytes(20 * [255]) + whole[80:], whole[:-9], other.getvalue()],
        "x0={}": [
            array.getvalue().replace(b"}", b"("),
            array.getvalue().replace(shape + b", }" + b" " * 12, b"(%d,)}" % 10**15).ljust(999),
        ],
    }
    for form, contents in damaged.items():
        for data in contents:
            (file := path.with_name("input")).write_bytes(data)
            done = command("run", str(path), "--input", form.format(file))
            assert (done.returncode, done.stderr.startswith("error: cannot read the input")) == (1, True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int4"])
def test_run_saves_narrow_results_so_that_they_can_be_read_back(path, dtype):
    x, graph = np.arange(6).astype(dtype), sg.Graph()
    graph.output("a/x", graph.input("a/x", (6,), dtype)[::-1])
    sg.compile(graph).save(path)
    np.save(first := path.with_name("x.npy"), x.view("V" + str(x.itemsize)))
    second, third = path.with_name("second.npz"), path.with_name("third.npz")
    for source, output in ((f"a/x={first}", second), (second, third)):
        assert not command("run", str(path), "--input", str(source), "--output", str(output)).stderr
    with np.load(third) as results:
        assert results["a%2Fx"].tolist() == [*range(6)]
