"""Seeded mutations of what users pass in. FUZZ_SEED gives other cases, and FUZZ_SCALE more of them."""

import json
import os
import random
import re

import numpy as np
import onnx
import pytest
from aocl_inputs import BATCHES
from google.protobuf.descriptor import FieldDescriptor
from onnx import numpy_helper

import stratagemm as sg
from stratagemm.core import cpus, target
from stratagemm.frontends.cli.aocl import files
from stratagemm.frontends.onnx.importer import CONVERTERS

SEED, SCALE = int(os.environ.get("FUZZ_SEED", 0)), int(os.environ.get("FUZZ_SCALE", 1))
ODD_TEXT = [
    *"\0\n\t \"'\\=,:-+*#{}[]",
    "",
    "-1",
    "0",
    "1e9",
    "9" * 5000,
    "²",
    "٣",
    "İ",
    "\ud800",
    "\xa0",
    "../x",
]
ODD_INTEGERS = [-(2**63), -(2**31), -5, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 16, 65, 2**40, 2**63 - 1]
ODD_FLOATS = [0.0, -1.0, 0.5, 1e-40, 1e38, float("inf"), float("nan")]


def fuzz(count, make, use):
    """Only our own errors may come out, and the cases must be neither all taken nor all refused."""
    refused = 0
    for index in range(count * SCALE):
        case = make(random.Random(f"{SEED} {index}"))
        try:
            use(case)
        except sg.Error:
            refused += 1
        except Exception as error:
            error.add_note(f"case {index} of seed {SEED}")
            raise
    assert 0 < refused < count * SCALE


def mutated_text(rng, text, words):
    parts = re.split(r"(\W)", text)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(parts) + 1)
        parts[start : start + rng.choice([0, 1, 1, 4])] = [rng.choice(rng.choice([ODD_TEXT, words, parts]))]
    return "".join(parts)


def mutated_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(min(len(data), rng.choice([600, len(data)])))  # the weights come after the nodes
        if rng.random() < 0.9:
            data[at] = rng.choice([data[at] ^ 1 << rng.randrange(8), rng.randrange(256), 0, 255])
        else:
            data[at : at + rng.randrange(9)] = rng.randbytes(rng.randint(1, 3))
    return bytes(data)


TARGETS = [
    {"kind": "llvm", "libs": ["mkl", "cblas"], "num-cores": 2, "opt-level": 1},
    {"kind": "llvm", "mcpu": "znver3", "mattr": ["+avx512f", "-fma"], "keys": ["cpu"], "model": "a b"},
    {"kind": "llvm", "mtriple": "arm64-apple-darwin", "mcpu": "apple-m1"},
    {"kind": "cuda", "arch": "sm_90", "libs": "cublas"},
]
WORDS = [*target.OPTIONS["llvm"], *cpus.FEATURES, *cpus.FEATURES["x86_64"], "kind", "native", "cuda", "linux"]


def target_string(rng):
    kind, *options = rng.choice(TARGETS).items()
    words = (f"-{key}='{','.join(x) if isinstance(x, list) else x}'" for key, x in options)
    return mutated_text(rng, " ".join([kind[1], *words]), WORDS)


def target_json(rng):
    return mutated_text(rng, json.dumps(rng.choice(TARGETS)), [*WORDS, "null", "[" * 900, "NaN", '{"a":1}'])


def target_dict(rng):
    nested = []
    for _ in range(2000):
        nested = [nested]
    odd = [None, True, b"llvm", 10**5000, (), *ODD_TEXT, *ODD_INTEGERS, *ODD_FLOATS, *WORDS]
    options = dict(rng.choice(TARGETS))
    key = rng.choice(rng.choice([odd, list(options)]))
    options[key] = rng.choice([rng.choice(odd), rng.sample(odd, 2), {"a": rng.choice(odd)}, nested])
    return options if rng.random() < 0.9 else options[key]


@pytest.mark.parametrize("make", [target_string, target_json, target_dict])
def test_a_target_is_refused_or_reads_back_from_its_text(make):
    def use(description):
        parsed = sg.Target.parse(description)
        try:
            assert sg.Target.parse(str(parsed)).cpu == parsed.cpu
        except sg.Error as error:  # a saved module holds this text
            raise AssertionError(str(parsed)) from error

    fuzz(2000, make, use)


def test_benchmark_files(tmp_path):
    path, words = tmp_path / "input.txt", [*files.TYPES, *files.ACTIVATIONS, *re.findall(r"\w+", BATCHES)]

    def make(rng):
        text = mutated_text(rng, BATCHES, words).encode(errors="surrogatepass")
        return text if rng.random() < 0.7 else mutated_bytes(rng, BATCHES.encode())

    def use(data):
        path.write_bytes(data)
        assert all(block.rows for block in files.read(path))

    fuzz(1500, make, use)


MODELS = [
    """(float[batch,4] x) => (float[batch,4] y) <float[4] b = {1,2,3,4}> {
        h = Gemm<alpha=0.5, transB=1>(x, wide)
        r = LeakyRelu<alpha=0.1>(h)
        p = MatMul(r, wide)
        n = LayerNormalization<axis=-1, epsilon=0.001>(p, b, b)
        y = Softmax<axis=1>(n)
    }""",
    """(float[n,6] x) => (float[a,b] y) <int64[1] z = {0}, int64[2] s = {2,-1}, int64[1] e = {5},
                                         int64[4] w = {0,1,0,2}> {
        d = Shape<end=1>(x)
        c = Concat<axis=0>(d, s)
        r = Reshape(x, c)
        t = Transpose<perm=[0,2,1]>(r)
        f = Flatten<axis=1>(t)
        u = Slice(f, z, e, z)
        p = Pad<mode="reflect">(u, w)
        a, b = Split<axis=1, num_outputs=2>(p)
        y = Add(a, a)
    }""",
    """(int64[3] i) => (float[3] y) <int64[1] a = {1}, float s = {0.5}, int8 z = {1}> {
        g = Gather<axis=0>(wide, i)
        q = QuantizeLinear(g, s, z)
        d = DequantizeLinear(q, s, z)
        c = Cast<to=11>(d)
        y = ReduceMean<keepdims=0>(c, a)
    }""",
    """(float[1,1,4,4] x) => (float[a,b] y) <float[2,1,2,2] k = {1,2,3,4,5,6,7,8}, int64[4] r = {1,1,2,1}> {
        c = Conv<strides=[2,2]>(x, k)
        t = Tile(c, r)
        a = Attention<is_causal=1, scale=0.5>(t, t, t)
        y = Einsum<equation="bhij,bhik->jk">(a, t)
    }""",
    """(float[2,3] x) => (float[2,3] y) <int64 a = {0}, int64 b = {3}, int64 c = {1}, int64[2] s = {2,3},
                                         float[1,2] t = {1,2}> {
        r = Range(a, b, c)
        e = Expand(r, s)
        k = ConstantOfShape<value = int64[1] {2}>(s)
        m = Mod(e, k)
        f = Cast<to=1>(m)
        z = Resize<mode="linear">(t, , , s)
        u = Trilu<upper=0>(z, c)
        y = Sum(x, f, u)
    }""",
]


def model_of(text):
    model = onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["": 23]> g {text}')
    if "wide" in text:  # large enough to stay in its file until the compile
        model.graph.initializer.append(numpy_helper.from_array(np.ones((256, 4), "float32"), "wide"))
    return model


def fields_of(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from fields_of(part)


def mutate_field(rng, model):
    message, field = rng.choice(list(fields_of(model)))
    if rng.random() < 0.1:
        field = rng.choice(message.DESCRIPTOR.fields)  # perhaps one that is not set
    names = [name for node in model.graph.node for name in (*node.input, *node.output)]
    values = {
        FieldDescriptor.TYPE_STRING: sorted(CONVERTERS)
        if field.name == "op_type"
        else [*names, "", "out", "1 é"],
        FieldDescriptor.TYPE_BYTES: [b"", b"\xff", b"edge", b"cubic", b"...i,i", bytes(8)],
        FieldDescriptor.TYPE_FLOAT: ODD_FLOATS,
    }.get(field.type, ODD_INTEGERS)
    held = getattr(message, field.name)
    try:
        if hasattr(held, "append"):
            items, at = list(held), rng.randrange(len(held) + 1)
            new = rng.sample(items if field.message_type else values, rng.choice([0, 1, 1, 1]))
            items[at : at + rng.choice([0, 1, 1])] = new
            message.ClearField(field.name)
            getattr(message, field.name).extend(items)
        elif field.message_type or rng.random() < 0.1:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, rng.choice(values))
    except ValueError:  # the field cannot hold that value
        mutate_field(rng, model)


def import_and_call(source):
    graph = sg.from_onnx(source)
    module = sg.compile(graph, "llvm -opt-level=0")
    types = [
        ([3 if isinstance(size, str) else size for size in shape], dtype)
        for shape, dtype in module.inputs.values()
    ]
    if all(np.prod(shape, dtype=float) < 2**16 and max(shape, default=0) < 2**16 for shape, _ in types):
        module(*(np.ones(shape, dtype) for shape, dtype in types))


@pytest.mark.parametrize("level", ["bytes", "fields"])
@pytest.mark.parametrize("text", MODELS, ids=["layers", "shapes", "quantised", "attention", "constants"])
def test_onnx_models(text, level, tmp_path):
    path, original = tmp_path / "model.onnx", model_of(text).SerializeToString()
    import_and_call(original)

    def make(rng):
        model = onnx.ModelProto.FromString(original)
        for _ in range(rng.randint(1, 2) * (level == "fields")):
            mutate_field(rng, model)
        data = model.SerializeToString() if level == "fields" else mutated_bytes(rng, original)
        path.write_bytes(data)
        return rng.choice([data, path])

    fuzz(80, make, import_and_call)


@pytest.mark.parametrize("name", [b"Gemm", b"batch", b"wide", b"alpha"])
def test_a_name_that_is_not_text(name):
    data = model_of(MODELS[0]).SerializeToString().replace(name, b"\xff" + name[1:])
    for source in (data, onnx.ModelProto.FromString(data)):
        with pytest.raises(sg.ModelError, match="not UTF-8"):
            sg.from_onnx(source)


@pytest.mark.parametrize(
    ("size", "nodes", "message"),
    [
        (2**40, "y = Resize(pair, , , s)", "resizing an axis of 2"),
        (3, "y = Resize<antialias=1>(pair, , , s)", "malformed"),
        (2**20, "c = ConstantOfShape<value=int64[1] {1}>(s) y = Reshape(x, c)", "a list of 1048576"),
        (2**40, "c = ConstantOfShape<value=int64[1] {1}>(s) y = GatherND(x, c)", "from 1 to 1"),
    ],
)
def test_a_small_model_cannot_ask_for_endless_work(size, nodes, message):
    constants = f"int64[1] s = {{{size}}}, float[2] pair = {{1,2}}"
    with pytest.raises(sg.ModelError, match=message):
        sg.from_onnx(model_of(f"(float[n] x) => (float[n] y) <{constants}> {{ {nodes} }}"))


@pytest.mark.parametrize(
    ("shape", "inputs", "message"),
    [
        ([1] * 65, 1, "limit of 64"),
        ([f"n{axis}" for axis in range(20_000)], 1, "limit of 64"),
        ([2**30, 2**29], 1, r"limit of 2\*\*58"),
        ([1], 4097, "at most 4096"),
    ],
    ids=["rank", "named rank", "elements", "inputs"],
)
def test_the_stated_limits(shape, inputs, message):
    graph = sg.Graph()
    with pytest.raises(sg.Error, match=message):
        [graph.input(f"x{index}", shape) for index in range(inputs)]
    model = model_of("(float[1] x) => (float[1] x) {}")
    model.graph.input.extend(onnx.helper.make_tensor_value_info(f"x{i}", 1, shape) for i in range(inputs))
    with pytest.raises(sg.Error, match=message):
        sg.from_onnx(model)
