import json
import os

import pytest
from support import command

import stratagemm as sg
from stratagemm.frontends.cli.commands import parse_shape


def test_doctor_says_what_it_found_and_why_not():
    found = json.loads(command("doctor", "--json", STRATAGEMM_NUM_THREADS="3").stdout)
    assert found["threads"] == {"count": 3, "from": "STRATAGEMM_NUM_THREADS"}
    assert os.path.exists(found["libraries"]["cblas"]["path"])
    text = command("doctor", STRATAGEMM_MKL_PATH="/absent", STRATAGEMM_CACHE_DIR="/dev/null/cache").stdout
    assert all(part in text for part in (found["cpu"]["name"], "/absent", "pip install mkl", "not writable"))


def test_explain():
    arguments = "explain", "batch,128,64", "batch,128,64", "--transpose-b", "--target", "llvm -libs=cblas"
    assert "* batch_matmul.cblas" in command(*arguments).stdout
    assert json.loads(command(*arguments, "--json").stdout)["nodes"][0]["chosen"] == "batch_matmul.cblas"


def test_bench_times_each_willing_implementation_and_numpy():
    arguments = "bench", "9x2x3", "9x2x5", "--transpose-a", "--dtype", "Complex64", "--threads", "1"
    rows = json.loads(command(*arguments, "--json").stdout)
    assert [row["implementation"].rpartition(".")[2] for row in rows] == [
        "small",
        "direct",
        "blocked",
        "numpy",
    ]
    assert [row["chosen"] for row in rows] == [True, False, False, False]
    assert rows[0]["gflops"] * rows[0]["seconds"] * 1e9 == pytest.approx(8 * 9 * 3 * 5 * 2)
    assert "against NumPy" in command("bench", "5", "5").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("explain", "3x4", "5x6"), "got 4 and 5"),
        (("explain", "3x4", "4x6", "--target", "llvm -libs=mlk"), "Valid: cblas, mkl"),
        (("bench", "n,4", "4x6"), "needs a number"),
        (("bench", "9999999x9999999", "9999999x1"), "do not fit in memory"),
        (("bench", "3x4", "4x6", "--threads", "0"), "from 1 to 256"),
    ],
)
def test_errors_are_one_message(arguments, message):
    done = command(*arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: ")
    assert message in done.stderr


@pytest.mark.parametrize(
    "text", ["8x3x4", "8X3X4", "8,3,4", "(8, 3, 4)", " [8,3,4] ", "8 x 3 x 4", "8\u00d73\u00d74"]
)
def test_shapes_as_people_type_them(text):
    assert parse_shape(text) == (8, 3, 4)


@pytest.mark.parametrize("text", ["", "3x", "3,,4", "-3x4", "3.5x4", "3 4", "9" * 30])
def test_shapes_that_cannot_be_read(text):
    with pytest.raises(sg.ShapeError, match="12x128x64"):
        parse_shape(text)
