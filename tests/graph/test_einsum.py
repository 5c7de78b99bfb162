"""`einsum`, against NumPy's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, TARGETS, integers, placed, steps, traced

import stratagemm as sg


@st.composite
def contractions(draw):
    sizes = {label: draw(st.sampled_from([1, 2, 3, 5, 9, 17, 0][: 6 + (label == "Z")])) for label in "ijkbZ"}
    dots, arrays, texts = draw(st.lists(st.integers(1, 3), max_size=2)), [], []
    for seed in range(draw(st.integers(1, 4))):
        labels = draw(st.text(list(sizes), max_size=4))
        stretched = draw(st.sampled_from([None, None, None, *labels]))
        shape = [1 if label == stretched else sizes[label] for label in labels]
        if dots and draw(st.booleans()):
            place = draw(st.integers(0, len(labels)))
            labels, shape[place:place] = (
                f"{labels[:place]}...{labels[place:]}",
                dots[draw(st.integers(0, len(dots))) :],
            )
        array = integers(shape, draw(st.sampled_from(["f8", "f8", "f4", "c16", "i8"])), seed)
        arrays.append(np.asarray(array, order=draw(st.sampled_from("CCF"))))
        texts.append(labels)
    subscripts = ",".join(texts)
    if draw(st.booleans()):
        used = sorted(set(subscripts) & set(sizes))
        kept = draw(st.lists(st.sampled_from(used), unique=True)) if used else []
        subscripts += "->" + "".join(draw(st.permutations(kept + ["..."] * ("..." in subscripts))))
    return subscripts, arrays


@settings(max_examples=200)
@given(contraction=contractions(), compiled=st.booleans())
def test_random_contractions(contraction, compiled):
    subscripts, arrays = contraction
    result = (
        sg.jit(lambda *values: np.einsum(subscripts, *values))(*arrays)
        if compiled
        else sg.einsum(subscripts, *arrays)
    )
    np.testing.assert_array_equal(result, np.einsum(subscripts, *arrays), strict=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("eqki,kl,eqlj,eq->eij", [(7, 8, 6, 24), (6, 6), (7, 8, 6, 24), (7, 8)]),
        ("abcd,icjdk->iajbk", [(2, 2, 2, 2), (5, 2, 4, 2, 9)]),
        ("bqhd,bkhd->bhqk", [(2, 9, 3, 16), (2, 11, 3, 16)]),
        ("abcd,cdef->aebf", [(3, 3, 7, 7), (7, 7, 3, 3)]),
        ("ijb,jkb,lkb->ilb", [(4, 4, 37)] * 3),
        ("a,ab,bc,cd,de,ef,f", [(3,), *[(3, 3)] * 5, (3,)]),
    ],
)
def test_contractions_from_practice(subscripts, shapes, target):
    arrays = [integers(shape, "f8", seed) for seed, shape in enumerate(shapes)]
    np.testing.assert_array_equal(
        sg.einsum(subscripts, *arrays, target=target), np.einsum(subscripts, *arrays, optimize=True)
    )


@pytest.mark.parametrize("dtype", [*DTYPES, "bfloat16"])
@pytest.mark.cpu_only
def test_a_batch_that_is_last_goes_in_lanes_with_no_copy(dtype):
    for subscripts, shapes in [
        ("ijb,jkb->ikb", [(3, 3, 1003)] * 2),
        ("ijb,jkb->ikb", [(8, 5, 301), (5, 7, 301)]),
        ("ijb,jkb->bik", [(4, 2, 9), (2, 5, 9)]),
        ("ib,ib->b", [(19, 77)] * 2),
        ("cijb,cjb->cib", [(2, 7, 3, 50), (2, 3, 50)]),
    ]:
        arrays = [placed(integers(shape, dtype, seed)) for seed, shape in enumerate(shapes)]
        expected = np.einsum(
            subscripts, *(x.astype("f4") if dtype == "bfloat16" else x for x in arrays)
        ).astype(dtype)
        graph = traced(lambda *values: sg.einsum(subscripts, *values), *arrays)
        np.testing.assert_array_equal(sg.einsum(subscripts, *arrays), expected, strict=True)
        np.testing.assert_array_equal(sg.compile(graph)(*arrays), expected, strict=True)
        assert [node.chosen for node in sg.explain(graph).nodes] == ["batch_matmul.llvm.lanes"]


@pytest.mark.cpu_only
def test_intermediate_results_keep_the_batch_last():
    graph = traced(lambda x: sg.einsum("ijb,jkb,lkb->ilb", x, x, x), np.ones((4, 4, 99)), names={99: "batch"})
    assert [node.chosen for node in sg.explain(graph).nodes] == ["batch_matmul.llvm.lanes"] * 2
    for batch in (1, 3, 70):
        x = integers((4, 4, batch), "f8")
        np.testing.assert_array_equal(sg.compile(graph)(x), np.einsum("ijb,jkb,lkb->ilb", x, x, x))


def test_the_order_avoids_large_intermediates_and_views_avoid_copies():
    matrix, vector = np.ones((50, 50)), np.ones(50)
    report = sg.explain(sg.einsum, "ij,jk,k->i", matrix, matrix, vector)
    assert all("1" in node.signature for node in report.nodes)
    heads = np.ones((2, 9, 3, 16))
    assert steps(traced(lambda x: sg.einsum("bqhd,bkhd->bhqk", x, x), heads)) == [("batch_matmul",)]
    assert steps(traced(lambda x: sg.einsum("ii", x), matrix)) == [("reduce",)]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32"])
def test_short_types_follow_numpy(dtype):
    x = (integers((9, 40), "i8") * 9).astype(dtype)
    for subscripts in ("ij,kj", "ij,ij->", "ij,kl->i"):
        np.testing.assert_array_equal(sg.einsum(subscripts, x, x), np.einsum(subscripts, x, x), strict=True)


def test_labels_as_lists_and_an_output():
    x, out = integers((3, 4, 4), "f4"), np.empty((4, 3), "f4")
    np.testing.assert_array_equal(
        sg.einsum(x, [..., 30, 2], x, [..., 2, 1]), np.einsum(x, [..., 30, 2], x, [..., 2, 1])
    )
    assert sg.einsum(x, [0, 1, 1], [1, 0], out=out) is out
    np.testing.assert_array_equal(out, np.einsum("ijj->ji", x))


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij->ij", "for 1 operands, but there are 2"),
        ("ij,jk->il", "'l' is in no operand"),
        ("ij,kj->ii", "'i' is repeated"),
        ("ij,jk->ik", "sizes of 'j' must be equal or 1, got 3 and 2"),
        ("ii,kj->k", "at 'i': their sizes must be equal"),
        ("ijk,kj->i", "does not fit an operand of rank 2"),
        ("...j,kj->k", "needs a '...'"),
        ("i.j,kj->i", "must be letters"),
        ("i1,k1->ik", "must be letters"),
        ("ij,kj->i->k", "must be letters"),
        (None, "as a string"),
    ],
)
def test_bad_subscripts(subscripts, message):
    out = np.full((2, 2), 7.0)
    with pytest.raises(sg.Error, match=message):
        sg.einsum(subscripts, np.ones((2, 3)), np.ones((2, 3)), out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_16_bit_floats_are_rounded_only_at_the_end(half):
    x = np.full((2, 40000), 2, half)
    x[1], x[0, :25] = -2, 4
    assert sg.einsum("ij,ij", x, np.ones_like(x)) == sg.einsum("ij->", x) == 50
    big, tiny = np.full((32, 32), 128, half), np.full((32, 32), 2**-14, half)
    result = sg.einsum("ij,jk,kl", big, big, tiny, optimize=True)
    assert result.dtype == half
    assert (result == 1024).all()


@pytest.mark.parametrize("dtype", ["float16", "int8", "complex64"])
def test_long_dot_products_across_rows_are_a_reduction(dtype):
    a, b = integers((40, 5, 9), dtype), integers((9, 40, 5), dtype, 1)
    assert sg.explain(sg.einsum, "bij,jbi->ji", a, b).nodes[0].op == "reduce"
    np.testing.assert_array_equal(sg.einsum("bij,jbi->ji", a, b), np.einsum("bij,jbi->ji", a, b), strict=True)
