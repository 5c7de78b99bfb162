import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TARGETS, assert_close, needs_mkl, normals, placed, poison_scratch, python, steps, traced

import stratagemm as sg
from stratagemm.codegen import machine
from stratagemm.lowering.backends.linker import Linker
from stratagemm.lowering.planning.planner import Bindings, Planner, Specialization
from stratagemm.runtime.program import Header


def expected(q, k, v, mask=None, causal=False, scale=None):
    """One query at a time, over the keys that it sees."""
    result = np.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)
    mask = np.broadcast_to(True if mask is None else mask, (*q.shape[:-1], k.shape[-2]))
    for b, h, i in np.ndindex(q.shape[:-1]):
        head, row = h // (q.shape[1] // k.shape[1]), mask[b, h, i]
        seen = (row if row.dtype == bool else row > -np.inf) & (
            np.arange(len(row)) <= (i if causal else np.inf)
        )
        if seen.any():
            scores = k[b, head, seen].astype(np.longdouble) @ q[b, h, i] * (scale or q.shape[-1] ** -0.5)
            scores = (
                scores if row.dtype == bool else (scores + row[seen]).astype(q.dtype).astype(np.longdouble)
            )
            weights = np.exp(scores - scores.max())
            result[b, h, i] = weights / weights.sum() @ v[b, head, seen]
    return result


def operands(queries, keys, depth=16, dtype="float32", heads=(2, 2), value_depth=None):
    shapes = (heads[0], queries, depth), (heads[1], keys, depth), (heads[1], keys, value_depth or depth)
    return [placed(normals((2, *shape), dtype, seed), seed != 1) for seed, shape in enumerate(shapes)]


@settings(max_examples=100)
@given(
    queries=st.sampled_from([1, 2, 3, 4, 7, 8, 9, 16, 17, 33, 70]),
    keys=st.sampled_from([1, 3, 8, 15, 63, 64, 65, 150]),
    depths=st.sampled_from([(16, 16), (5, 21), (64, 70)]),
    dtype=st.sampled_from(["float32", "float64"]),
    heads=st.sampled_from([(2, 2), (4, 2), (3, 1)]),
    masking=st.sampled_from([None, "keys", "pairs", "added"]),
    causal=st.booleans(),
)
def test_against_a_plain_loop(queries, keys, depths, dtype, heads, masking, causal):
    q, k, v = operands(queries, keys, depths[0], dtype, heads, depths[1])
    noise = normals((2, heads[0], queries, keys), dtype)
    mask = {None: None, "keys": noise[:, :1, :1] > -0.5, "pairs": noise[0, 0] > 0, "added": noise}[masking]
    mask = None if mask is None else placed(mask)
    poison_scratch()
    result = sg.attention(
        q, k, v, mask, causal=causal, out=placed(np.zeros((*q.shape[:-1], depths[1]), dtype))
    )
    assert_close(result, expected(q, k, v, mask, causal))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("queries", [1, 20])
class TestFaults:
    def test_a_query_that_sees_no_key_gives_zeros(self, queries, target):
        q, k, v = operands(queries, 150)
        mask = np.ones((2, 1, queries, 150), bool)
        mask[1, :, 0] = False
        result = sg.attention(q, k, v, mask, target=target)
        assert not result[1, :, 0].any()
        assert_close(result, expected(q, k, v, mask))

    @pytest.mark.parametrize("low", [-3.4e38, -1e9, -1e4, -np.inf])
    def test_huge_additive_masks_over_the_first_block_and_over_every_key(self, low, queries, target):
        q, k, v = operands(queries, 150)
        mask = np.zeros((2, 1, 1, 150), "f4")
        mask[0, ..., :100] = mask[1] = low
        assert_close(
            sg.attention(q, k, v, mask, target=target), expected(q, k, v, mask), 10000 if low == -1e4 else 30
        )

    def test_a_nan_in_a_hidden_key_stays_hidden_and_one_in_a_query_spoils_its_row(self, queries, target):
        q, k, v = operands(queries, 150)
        mask = np.arange(150) % 7 > 0
        k[:, :, ~mask], q[1, 1, 0, 3] = np.nan, np.nan
        assert np.argwhere(np.isnan(sg.attention(q, k, v, mask, target=target)).any(-1)).tolist() == [
            [1, 1, 0]
        ]

    @pytest.mark.parametrize("guarded", [False, True])
    @pytest.mark.cpu_only
    def test_a_spelled_out_graph_keeps_its_own_meaning_for_a_hidden_row(self, guarded, queries, target):
        def spelled_out(q, k, v, mask):
            weights = sg.softmax(sg.where(mask, q @ k.mT / 4, -np.inf))
            return (sg.where(sg.isnan(weights), 0, weights) if guarded else weights) @ v

        arrays = [*operands(queries, 150), np.arange(2)[:, None, None, None] > np.zeros(150)]
        graph, wanted = traced(spelled_out, *arrays), expected(*arrays)
        wanted[0] = 0 if guarded else np.nan
        assert_close(sg.compile(graph, target)(*arrays), wanted)
        assert (steps(graph, target) == [("attention", "mask")]) == (target == "llvm")

    def test_grouped_causal_strided_and_empty(self, queries, target):
        q, k, v = operands(queries, 30, heads=(4, 2))
        out = np.empty(q.shape[::-1], "f4").T
        sg.attention(
            np.asfortranarray(q), k[:, :, ::-1], v[..., ::-1], causal=True, scale=0.3, out=out, target=target
        )
        assert_close(out, expected(q, k[:, :, ::-1], v[..., ::-1], causal=True, scale=0.3))
        assert not sg.attention(q, k[:, :, :0], v[:, :, :0], target=target).any()
        assert sg.attention(q[:, :, :0], k, v, target=target).shape == (2, 4, 0, 16)


@pytest.mark.cpu_only
def test_one_compile_serves_every_length_with_the_same_bits_on_any_threads(monkeypatch):
    graph = traced(lambda *x: sg.attention(*x, causal=True), *operands(5, 7), names={5: "queries", 7: "keys"})
    module = sg.compile(graph)
    assert [module.explain(queries=count).nodes[0].chosen[15:] for count in (1, 99)] == ["single", "strips"]
    monkeypatch.delattr(machine, "LoadedCode")
    for lengths in ((1, 1), (2, 300), (300, 300)):
        results = set()
        for threads in (1, 3, 7):
            sg.set_num_threads(threads)
            results.add(module(*operands(*lengths)).tobytes())
        assert len(results) == 1


def test_memory_does_not_grow_with_the_length():
    graph = sg.Graph()
    graph.output("y", sg.attention(*(graph.input(name, (1, 1, 10**6, 64)) for name in "qkv")))
    planner = Planner(graph, sg.Target.parse("llvm -num-cores=1"))
    program = Linker(planner.target).link(planner, Bindings({}, Specialization.GRAPH), False)[1]
    assert program.words[Header.WORKSPACE_BYTES] < 2**20


@needs_mkl
def test_under_mkl_both_products_go_to_mkl():
    code = """
        q = np.ones((2, 3, 20, 8), "f4")
        sg.attention(q, q, q, target="llvm -libs=mkl")
        nodes = sg.explain(sg.attention, q, q, q, target="llvm -libs=mkl").nodes
        print([(node.name, node.chosen) for node in nodes])
    """
    printed = python(code, MKL_VERBOSE=1)
    assert printed.count("SGEMM_BATCH_STRIDED") == printed.count("batch_matmul.mkl") == 2
    assert "('result.weights', 'softmax.llvm')" in printed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q, k[..., :3], v), "depths"),
        (lambda q, k, v: (q, k, v[:, :, :3]), "lengths"),
        (lambda q, k, v: (q[:, :3], k, v), "must divide"),
        (lambda q, k, v: (q, k, v, np.ones((9, 9), bool)), "the mask"),
        (lambda q, k, v: (q, k, v, np.ones(7, int)), "mask of int64"),
        (lambda q, k, v: (q[0, 0, 0], k, v), "at least the axes"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises(sg.Error, match=message):
        sg.attention(*change(*operands(5, 7, heads=(4, 2))))


@pytest.mark.parametrize(
    "dtypes", ["bfloat16 bfloat16 bfloat16", "float16 float16 float16", "f4 f2 f2", "f8 f2 f4"]
)
@pytest.mark.parametrize("queries", [1, 37])
def test_narrow_operands_give_the_bits_of_wide_ones(dtypes, queries):
    wide = operands(queries, 150, 21, "float32", (4, 2), 70)
    narrow = [placed(x.astype(dtype)) for x, dtype in zip(wide, dtypes.split(), strict=True)]
    poison_scratch()
    result = sg.attention(*narrow, causal=queries > 1)
    same = [x.astype("f8" if "f8" in dtypes else "f4") for x in narrow]
    assert result.tobytes() == sg.attention(*same, causal=queries > 1).astype(result.dtype).tobytes()


@pytest.mark.cpu_only
def test_a_narrow_cache_is_read_in_place_and_survives_saving():
    q, k, v = operands(1, 150, dtype="float16")
    graph = traced(sg.attention, q, k, v)
    assert steps(graph) == [("attention",), ("pointwise", "cast")]
    module = pickle.loads(pickle.dumps(sg.compile(graph)))
    assert module(q, k, v).tobytes() == sg.attention(q, k, v).tobytes()
