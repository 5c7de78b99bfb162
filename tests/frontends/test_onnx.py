import json
import os
import re
import sys
import warnings

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from support import ROOT, TARGETS, command, narrow_numbers, normals, python

import stratagemm as sg
from stratagemm.codegen import machine
from stratagemm.frontends.onnx.importer import CONVERTERS

# What the docs say is left out. Any other refusal of a supported op fails the test.
LEFT_OUT = "element type|declared rank|must be a constant|stride equal|training mode|tf_crop|aspect ratio"
# Their expected values are closer than the primitive ops that they are expanded into can come,
# or are for floats outside an integer's range, where ONNX leaves a cast undefined.
BEYOND_THEIR_OPS = r"small_log_probability.*expanded|FLOAT(16)?_to_INT4"


def with_constant_options(model, inputs):
    """The cases pass shapes and axes as inputs. Exported models hold them as constants."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    kept = 0 if model.graph.node[0].op_type in ("Range", "Resize", "ConstantOfShape") else 1
    for info, array in list(zip(model.graph.input, inputs, strict=True))[kept:]:
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), info.name))
    return model, inputs[:kept]


def test_onnxs_own_node_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    passed = []
    for case in cases:
        if any(node.op_type not in CONVERTERS for node in case.model.graph.node) or re.search(
            BEYOND_THEIR_OPS, case.name
        ):
            continue
        inputs, outputs = (
            [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in xs]
            for xs in case.data_sets[0]
        )
        try:
            try:
                graph = sg.from_onnx(case.model)
            except sg.ModelError as error:
                if "must be a constant" not in str(error):
                    raise
                model, inputs = with_constant_options(case.model, inputs)
                graph = sg.from_onnx(model)
        except sg.ModelError as error:
            if re.search(LEFT_OUT, str(error)):
                continue
            raise
        results = sg.compile(graph)(*inputs)
        for result, expected in zip(results if len(outputs) > 1 else [results], outputs, strict=True):
            assert result.dtype == expected.dtype, case.name
            rtol, atol = case.rtol, case.atol
            if "float16" in result.dtype.name:  # the expected values were rounded at every step
                rtol = atol = 2 * float(ml_dtypes.finfo(result.dtype).eps)
            if result.dtype.kind == "V":
                result, expected = result.astype(float), expected.astype(float)
            np.testing.assert_allclose(result, expected, rtol, atol, strict=True, err_msg=case.name)
        passed.append(case)
    assert {node.op_type for case in passed for node in case.model.graph.node} >= set(CONVERTERS) - {"Conv"}
    print(len(passed), "passed")


def test_the_docs_list_every_op():
    assert set(CONVERTERS) <= set(re.findall(r"\w+", (ROOT / "docs/onnx.md").read_text()))


def model_of(nodes, inputs, constants=(), opset=18):
    infos = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()
    ]
    tensors = [numpy_helper.from_array(array, name) for name, array in dict(constants).items()]
    graph = helper.make_graph(nodes, "g", infos, [helper.make_empty_tensor_value_info("y")], tensors)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def agrees_with_onnxruntime(model, *arrays):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expected = session.run(
        None, {info.name: x for info, x in zip(session.get_inputs(), arrays, strict=True)}
    )[0]
    np.testing.assert_allclose(
        sg.compile(sg.from_onnx(model))(*arrays), expected, rtol=1e-4, atol=1e-5, strict=True
    )


def test_patches_of_an_image_of_any_size():
    node = helper.make_node("Conv", ["x", "w", "b"], ["y"], strides=[4, 3])
    constants = {"w": normals((20, 3, 4, 3), "f4"), "b": normals((20,), "f4")}
    for shape in ((2, 3, 8, 9), (1, 3, 14, 7)):
        agrees_with_onnxruntime(model_of([node], {"x": ["n", 3, "h", None]}, constants), normals(shape, "f4"))


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_flattens_before_opset_13(opset):
    model = model_of([helper.make_node("Softmax", ["x"], ["y"], axis=1)], {"x": ["n", 3, 4]}, opset=opset)
    agrees_with_onnxruntime(model, normals((2, 3, 4), "f4"))


def test_sizes_named_differently_are_checked_at_the_call():
    model = model_of(
        [helper.make_node("Add", ["a", "b"], ["y"], name="sum")], {"a": ["batch size"], "b": [None]}
    )
    agrees_with_onnxruntime(model, *normals((2, 5), "f4"))
    with pytest.raises(sg.ShapeError, match=r"node 'sum'.*batch_size == b_0, but they are 2 and 3"):
        sg.compile(sg.from_onnx(model))(np.ones(2, "f4"), np.ones(3, "f4"))


@pytest.mark.parametrize(
    "last",
    [
        [
            ("Div", ["less4", "two"], "half"),
            ("Add", ["half", "two"], "size"),
            ("ConstantOfShape", ["size"], "y"),
        ],
        [("Slice", ["x", "far", "farther", "zero", "back"], "y")],
        [("Slice", ["x", "less4", "n"], "y")],
        [("Sub", ["four", "n"], "rest"), ("Concat", ["two", "rest"], "pads"), ("Pad", ["x", "pads"], "y")],
    ],
)
def test_shape_arithmetic_whose_sign_depends_on_the_size(last):
    nodes = [("Shape", ["x"], "n"), ("Sub", ["n", "four"], "less4"), *last]
    protos = [
        helper.make_node(op, inputs, [out], **{"axis": 0} if op == "Concat" else {})
        for op, inputs, out in nodes
    ]
    numbers = {"zero": 0, "two": 2, "four": 4, "back": -1, "far": -6, "farther": -100}
    model = model_of(protos, {"x": ["n"]}, {name: np.array([number]) for name, number in numbers.items()})
    for size in (1, 3, 4, 9):
        agrees_with_onnxruntime(model, normals((size,), "f4"))


def test_einsum_broadcasts_a_summed_axis_and_checks_a_diagonal():
    node = helper.make_node("Einsum", ["a", "b"], ["y"], equation="ij,ij->j")
    agrees_with_onnxruntime(
        model_of([node], {"a": [2, 3], "b": [1, 3]}), normals((2, 3), "f4"), normals((1, 3), "f4")
    )
    with pytest.raises(sg.ModelError, match="got 2 and 3"):
        sg.from_onnx(model_of([helper.make_node("Einsum", ["a"], ["y"], equation="ii->i")], {"a": [2, 3]}))


def test_every_unsupported_op_is_named_in_one_error():
    nodes = [helper.make_node(op, ["x"], ["y"]) for op in ("LSTM", "Relu", "TopK", "TopK")]
    nodes.append(helper.make_node("Gelu", ["x"], ["y"], domain="com.microsoft"))
    with pytest.raises(sg.ModelError, match=r"'LSTM' \(1 node\), 'TopK' \(2 nodes\), 'com.microsoft.Gelu'"):
        sg.from_onnx(model_of(nodes, {"x": [2]}))


@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        (helper.make_node("Add", ["x", "nothing"], ["y"]), 18, "'nothing' is used before"),
        (helper.make_node("Add", ["x"], ["y"]), 18, "Add.*2 operands"),
        (helper.make_node("Concat", ["x"], ["y"]), 18, "axis None"),
        (helper.make_node("Cast", ["x"], ["y"], to=onnx.TensorProto.STRING), 18, "STRING is not supported"),
        (helper.make_node("Reshape", ["x", "x"], ["y"]), 18, "must be a constant"),
        (helper.make_node("Clip", ["x"], ["y"], min=0.0), 9, "opset 9"),
    ],
)
def test_bad_nodes(node, opset, message):
    with pytest.raises(sg.ModelError, match=message):
        sg.from_onnx(model_of([node], {"x": [2]}, opset=opset))


WEIGHTS, X = normals((50, 40), "f4"), normals((3, 50), "f4")


def saved(folder, location=None):
    """A model of one product, with its weights inside it or in `weights.bin` and said to be at `location`."""
    model, path = (
        model_of([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": ["n", 50]}, {"w": WEIGHTS}),
        folder / "model.onnx",
    )
    folder.mkdir(exist_ok=True)
    if location is not None:
        (folder / "weights.bin").write_bytes(b"pad" + WEIGHTS.tobytes())
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, 3, WEIGHTS.nbytes)
        model.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return path


def works(source):
    return np.allclose(sg.compile(sg.from_onnx(source))(X), X @ WEIGHTS, atol=1e-4)


def test_paths_bytes_and_external_data(tmp_path):
    inside, outside = saved(tmp_path / "a"), saved(tmp_path / "b", "weights.bin")
    assert all(map(works, (inside, str(inside), inside.read_bytes(), onnx.load(inside), outside)))
    with pytest.raises(sg.ModelError, match="model's path"):
        sg.from_onnx(outside.read_bytes())


def test_links_as_in_the_hugging_face_cache_load(tmp_path):
    saved(tmp_path / "blobs", "model.data")
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.onnx").symlink_to("../blobs/model.onnx")
    (snapshot / "model.data").symlink_to("../blobs/weights.bin")
    assert works(snapshot / "model.onnx")


@pytest.mark.parametrize(
    "location", ["../other/weights.bin", "sub/../../other/weights.bin", "{other}", "link", ""]
)
def test_weights_outside_the_models_folder_are_refused(location, tmp_path):
    other = saved(tmp_path / "other", "weights.bin").with_name("weights.bin")
    path = saved(tmp_path / "model", location.format(other=other))
    path.with_name("link").symlink_to(other)
    with pytest.raises(sg.ModelError, match="outside the model's folder"):
        sg.from_onnx(path)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.onnx", lambda data: data[: len(data) // 2], "truncated"),
        ("model.onnx", lambda data: data[:-6], "truncated"),
        ("model.onnx", lambda data: b"", "empty"),
        ("model.onnx", lambda data: b"<!DOCTYPE html><html></html>", "not an ONNX model"),
        ("model.onnx", lambda data: b"PK\x03\x04" + bytes(99), "not an ONNX model"),
        ("model.onnx", lambda data: POINTER, "Git LFS pointer"),
        ("model.onnx", None, "cannot read .*No such file"),
        ("weights.bin", lambda data: data[:-1], "weights.bin is truncated"),
        ("weights.bin", lambda data: POINTER, "Git LFS pointer"),
        ("weights.bin", None, "weights file .*weights.bin: No such file"),
    ],
)
def test_damaged_files_name_the_cause(name, change, message, tmp_path):
    path = saved(tmp_path, "weights.bin")
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    if change:
        (tmp_path / name).write_bytes(change(data))
    with pytest.raises(sg.ModelError, match=message):
        sg.from_onnx(path)


def test_a_file_that_changes_reaches_neither_a_module_nor_a_graph_unnoticed(tmp_path):
    path = saved(tmp_path)
    graph = sg.from_onnx(path)
    module = sg.compile(graph)
    path.write_bytes(bytes(path.stat().st_size))
    os.utime(path, (1, 1))
    assert np.allclose(module(X), X @ WEIGHTS, atol=1e-4)
    with pytest.raises(sg.ModelError, match="has changed"):
        sg.compile(graph)


def test_the_command_line_explains_and_runs_a_model(tmp_path):
    path, output = saved(tmp_path), tmp_path / "results.npz"
    np.save(tmp_path / "x.npy", X)
    assert "* batch_matmul.llvm.packed" in command("explain", path, "--size", "n=4").stdout
    assert (
        "y: float32 [3,40]"
        in command("run", path, "--input", f"x={tmp_path}/x.npy", "--output", output).stdout
    )
    with np.load(output) as results:
        assert np.allclose(results["y"], X @ WEIGHTS, atol=1e-4)
    assert json.loads(command("run", path, "--size", "n=7", "--json").stdout)["outputs"]["y"]["shape"] == [
        7,
        40,
    ]
    for arguments, message in (
        (["--input", "x=absent.npy"], "cannot read"),
        (["--size", "m=2"], "unknown size"),
    ):
        assert command("run", path, *arguments).stderr.startswith(f"error: {message}")


@pytest.fixture(scope="module")
def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def tokens(batch, length):
    rng = np.random.default_rng(length)
    mask = np.arange(length) < rng.integers(length // 2 + 1, length + 1, (batch, 1))
    ids = rng.integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": mask.astype("i8"), "token_type_ids": ids % 2}


@pytest.mark.parametrize("target", TARGETS)
def test_minilm_matches_onnxruntime_at_every_size_from_one_compile(target, minilm, monkeypatch):
    module, session = sg.compile(sg.from_onnx(minilm), target), onnxruntime.InferenceSession(minilm)
    monkeypatch.delattr(machine, "LoadedCode")
    for batch, length in [
        *((batch, length) for batch in (1, 2, 3) for length in (1, 2, 3, 4, 17)),
        (5, 128),
        (1, 512),
    ]:
        expected = session.run(None, tokens(batch, length))[0]
        assert np.linalg.norm(module(**tokens(batch, length)) - expected) < 1e-5 * np.linalg.norm(expected)
    assert len(str(module.explain()).splitlines()) < 40
    with pytest.raises(sg.ShapeError, match="513 and 512"):
        module(**tokens(1, 513))
    with pytest.raises(sg.OutOfRangeError, match=r"word_embeddings.*index 30522 .* to 30521"):
        module(**tokens(1, 4) | {"input_ids": np.full((1, 4), 30522)})


def test_int8_minilm_matches_onnxruntime_layer_by_layer():
    """One flipped rounding grows from layer to layer, so each is given the other's input."""
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    whole, norms = (
        sg.compile(sg.from_onnx(model)),
        [x for x in model.graph.node if x.name.endswith("LayerNorm/Add_1")],
    )
    names = [node.output[0] for node in norms]
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names[:-1])
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    feeds = tokens(2, 9)
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(names, feeds)
    assert np.linalg.norm(whole(**feeds) - expected[-1]) < 0.3 * np.linalg.norm(expected[-1])
    for node in model.graph.node:
        node.input[:] = [f"{name}.given" if name in names else name for name in node.input]
    given = {f"{name}.given": x for name, x in zip(names, expected, strict=True)}
    model.graph.input.extend(helper.make_tensor_value_info(name, 1, x.shape) for name, x in given.items())
    last, *others = sg.compile(sg.from_onnx(model))(**feeds, **given)
    errors = [
        np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in zip([*others, last], expected, strict=True)
    ]
    assert np.median(errors) < 1e-6
    assert max(errors) < 5e-3


@pytest.mark.cpu_only
def test_int4_weights_stay_packed(tmp_path):
    q, scales = narrow_numbers((71, 21), "int4"), normals((3, 21), "f4")
    nodes = [
        helper.make_node("DequantizeLinear", ["q", "scales"], ["w"], axis=0, block_size=32),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    model, x = model_of(nodes, {"x": ["n", 71]}, {"q": q, "scales": scales}, opset=21), normals((3, 71), "f4")
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    module = sg.compile(sg.from_onnx(tmp_path / "model.onnx"))
    np.testing.assert_allclose(module(x), x @ (q.astype(float) * scales[np.arange(71) // 32]), atol=1e-4)
    assert "unpacking int4" in str(module.explain())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_minilms_weights_are_held_once(minilm, tmp_path):
    """With an empty cache, the first product has already paged LLVM in."""
    code = """
        def kilobytes(field):
            return int(next(line for line in open("/proc/self/status") if line.startswith(field)).split()[1])
        sg.matmul(np.ones((99, 99)), np.ones((99, 99)))
        before = kilobytes("VmRSS")
        graph = sg.from_onnx(sys.argv[1])
        module = sg.compile(graph)
        for _ in range(3):
            module(*np.ones((3, 8, 128), "i8"))
        print((kilobytes("VmHWM") - before) * 1024 / os.path.getsize(sys.argv[1]))
    """
    assert float(python(code, minilm, STRATAGEMM_NUM_THREADS=2, STRATAGEMM_CACHE_DIR=tmp_path)) < 1.4


def parsed(text, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in initializers.items())
    return model


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("base", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("kind", "odd"), [("int32", 2**24 + 1), ("int64", 2**24 + 1), ("int64", 2**53 + 1), ("double", 2**24 + 1)]
)
def test_pow_knows_a_large_odd_exponent(base, kind, odd, constant):
    x, name = np.array([-1, 1, -0.0, -2], base), {"float32": "float", "float64": "double"}.get(base, base)
    for exponent, expected in ((odd, [-1, 1, -0.0, -np.inf]), (odd - 1, [1, 1, 0, np.inf])):
        y = np.array(exponent, kind)
        text = f"({name}[4] x, {kind} y) => ({name}[4] z) {{ z = Pow(x, y) }}"
        model = parsed(text, **{"y": y} if constant else {})
        found = sg.compile(sg.from_onnx(model))(*[x] if constant else [x, y])
        assert found.tobytes() == np.array(expected, base).tobytes()


def test_integers_keep_their_digits_in_a_norm_and_a_scaled_product():
    norm = parsed("(int32[2] x) => (int32[1] y) { y = ReduceL2(x) }")
    assert sg.compile(sg.from_onnx(norm))(np.full(2, 50_000, "i4")) == 70710
    product = parsed("(int64[1,1] a, int64[1,1] b) => (int64[1,1] y) { y = Gemm<alpha=3.0>(a, b) }")
    assert sg.compile(sg.from_onnx(product))([[2**53 + 1]], [[1]]).item() == 3 * (2**53 + 1)


def test_a_compiled_model_does_not_depend_on_its_file_even_for_weights_that_it_has_not_needed(tmp_path):
    text = "(float[n,64] x) => (float[m,64] y) { t = Slice(x, start, end) y = MatMul(t, w) }"
    w, bounds = normals((64, 64), "float32"), {"start": np.array([4096]), "end": np.array([2**63 - 1])}
    onnx.save(parsed(text, w=w, **bounds), path := tmp_path / "model.onnx")
    modules = [sg.compile(sg.from_onnx(path), target) for target in ("llvm", "llvm -libs=cblas")]
    onnx.save(parsed(text, w=-w, **bounds), path)
    x = normals((5000, 64), "float32")
    for module in modules:
        module.save(tmp_path / "model.sgm")
        for each in (module, sg.load(tmp_path / "model.sgm")):
            np.testing.assert_allclose(each(x), x[4096:] @ w, atol=1e-4)


def test_one_error_names_every_op_that_is_refused_for_whatever_reason():
    text = """(float[1,3,8,8] x, string[1] label) => (float[1,3,8,8] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w)
        b = MaxPool<kernel_shape = [2, 2]>(a)
        c = Conv<pads = [1, 1, 1, 1]>(b, w)
        d = Resize(c, "", scales)
        e = Cast<to = 8>(d)
        y = Relu(e)
    }"""
    with pytest.raises(sg.ModelError) as caught:
        sg.from_onnx(parsed(text, w=np.ones((3, 3, 3, 3), "f"), scales=np.float32([1, 1, 2, 2])))
    for part in ("'MaxPool' (1 node)", "(Conv) and 1 more", "(Resize)", "(Cast)", "input 'label'"):
        assert part in str(caught.value)
    assert "Relu" not in str(caught.value)
