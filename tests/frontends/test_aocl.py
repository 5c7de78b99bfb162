"""AOCL's benchmark files."""

import json

import pytest
from aocl_inputs import BATCHES
from hypothesis import given
from hypothesis import strategies as st
from support import command

import stratagemm as sg
from stratagemm.frontends.cli.aocl import files, problems, running


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "input.txt").write_bytes(text.encode())
        return tmp_path / "input.txt"

    return save


def test_all_three_forms_pass_their_check(saved):
    done = command("bench", saved(BATCHES), "--check", "--json")
    results = json.loads(done.stdout)
    assert done.returncode == 0
    assert [result["status"] for result in results] == ["ok"] * 15 + ["skipped"]
    assert [(result["line"], result["problems"]) for result in results[12:]] == [
        (1, 3),
        (5, 3),
        (10, 1),
        (11, 1),
    ]


def test_timing_names_the_implementation(saved):
    path = saved("r n n n r 40 50 60 60 50 50 f32f32f32of32:relu")
    *_, name, gops = command("bench", path, "--target", "llvm -libs=cblas").stdout.splitlines()[1].split()
    assert name == "grouped_matmul.cblas"
    assert float(gops) > 0


@pytest.mark.parametrize("name", list(problems.POST_OPS))
@pytest.mark.parametrize("types", ["f32f32f32of32", "u8s8s32os8"])
def test_the_check_notices_a_post_op_that_is_left_out(name, types, saved, monkeypatch):
    monkeypatch.setitem(problems.POST_OPS, name, problems.POST_OPS[name]._replace(ours=lambda x, *_: x + 0))
    monkeypatch.setattr(problems, "epilogue", problems.epilogue.__wrapped__)
    blocks = files.read(
        saved(f"r n n n n 30 40 500 500 40 40 {types}:{name.replace('scale', 'scale=vector')}")
    )
    assert [result.status for result in running.run(blocks, sg.Target.parse("llvm"), True)] == ["mismatch"]


def test_how_a_file_was_saved_changes_nothing(saved):
    clean = [block._replace(line=0) for block in files.read(saved(BATCHES))]
    messy = "\ufeff" + BATCHES.upper().replace(" ", " \t").replace(",", ", ").replace("\n", " \r\n\r\n")
    for text in (messy, BATCHES.replace("\n", "\r"), "# a remark\n" + BATCHES.rstrip()):
        assert [block._replace(line=0) for block in files.read(saved(text))] == clean


ROW = "r n n n n 4 6 5 5 6 6"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"\n*:bs=1\n{ROW} rleu", "line 3, postops: unknown token 'rleu'. Did you mean 'relu'"),
        (f"{ROW} *:bias=f64", "line 1, postops: unknown value for bias"),
        (f"{ROW} *:relu=2", "takes no value"),
        (f"{ROW} *:scale", "unknown value for scale"),
        (f"{ROW} *:group_size=0", "group_size"),
        (f"{ROW} f64:none", "line 1, type: unknown type"),
        (f"{ROW} none", "TYPE:postops"),
        ("r n x n n 4 6 5 5 6 6 *:none", "line 1, transb: expected n or t"),
        ("r n n n n 4 -6 5 5 6 6 *:none", "line 1, n: '-6'"),
        ("r n n n n 4 6 5 4 6 6 *:none", "line 1, lda: it must be at least 5"),
        ("c n n n n 4 6 5 4 5 3 *:none", "line 1, ldc: it must be at least 4"),
        ("*:bs=1\nr n n n n 4 6 5", "line 2, lda: a row has 12 fields"),
        (f"*:bs=2\n{ROW} none\n*:bs=1\n{ROW} none", "line 1, bs: it promises 2, but only 1 follow"),
        (f"*:group_count=1\n{ROW} none", "line 2, group_size"),
        ("*:size=1", "line 1, header"),
        ("\n", "lists no problems"),
    ],
)
def test_errors_give_the_line_and_the_field(text, message, saved):
    with pytest.raises(sg.ArgumentError, match=message):
        files.read(saved(text))


@pytest.mark.parametrize(
    "text",
    [
        "r n n n n 9000000 9000000 1 1 9000000 9000000 *:none",
        f"*:group_count=1\ngroup_size=99999999999\n{ROW} none",
        f"{ROW} *:none\nr n n n n 9 9 9 999999999999999 9 9 *:none",
    ],
)
def test_what_cannot_fit_is_refused_before_anything_runs(text, saved):
    done = command("bench", saved(text))
    assert (done.returncode, done.stdout) == (1, "")
    assert "GiB" in done.stderr
    assert "Traceback" not in done.stderr


@given(st.data())
def test_any_mutation_is_read_or_refused(tmp_path_factory, data):
    start, length = data.draw(st.integers(0, len(BATCHES))), data.draw(st.integers(0, 12))
    path = tmp_path_factory.getbasetemp() / "mutated.txt"
    insert = data.draw(st.binary(max_size=3) | st.text(":=,* \n09rt", max_size=4).map(str.encode))
    path.write_bytes(BATCHES[:start].encode() + insert + BATCHES[start + length :].encode())
    try:
        outcome = all(block.rows for block in files.read(path))
    except sg.Error as error:
        outcome = str(path) in str(error)
    assert outcome
