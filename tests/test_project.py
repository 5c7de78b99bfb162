"""The examples, docs, benchmarks and packaging."""

import ast
import os
import re
import shutil
import subprocess
import sys

import networkx
import pytest
from support import ROOT

# Each layer, and those that it may import.
LAYERS = {
    "core": "",
    "codegen": "core",
    "graph": "core",
    "runtime": "core codegen",
    "schedules": "core codegen",
    "strategy": "core codegen graph runtime schedules",
    "lowering": "core codegen graph runtime schedules strategy",
    "frontends": "core codegen graph runtime schedules strategy lowering",
}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples(path):
    assert "chosen" in run(sys.executable, path, env=os.environ | {"STRATAGEMM_MKL_PATH": "/absent"})


@pytest.mark.parametrize(
    "path", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name
)
def test_the_docs_code_runs_and_their_links_lead_somewhere(path):
    text = path.read_text()
    run(sys.executable, "-c", "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (path.parent / link).exists(), link


def test_the_comparison_gives_a_table_and_a_chart(tmp_path):
    options = ["--suite", "small", "--seed", 0, "--count", 2, "--peers", "numpy", "--rounds", 1]
    printed = run(sys.executable, ROOT / "benchmarks/compare.py", *options, "--chart", tmp_path / "chart.png")
    assert "small, arrays: geometric mean" in printed
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_go_one_way(layer):
    for path in (ROOT / layer).rglob("*.py"):
        depth = len(path.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == depth:
                assert node.module.partition(".")[0] in LAYERS[layer].split(), path


def imports_at_run_time(node):
    if isinstance(node, ast.ImportFrom) and node.level:
        yield node
    elif not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)):
        for child in ast.iter_child_nodes(node):
            yield from imports_at_run_time(child)


def test_no_files_import_each_other_in_a_circle():
    imports = networkx.DiGraph()
    for path in (path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")):
        for node in imports_at_run_time(ast.parse(path.read_text())):
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for places in ((base / alias.name, base) for alias in node.names):
                files = (file for x in places for file in (x.with_suffix(".py"), x / "__init__.py"))
                imports.add_edge(path, next(filter(os.path.exists, files)))
    assert len(imports) > 200
    assert not [group for group in networkx.strongly_connected_components(imports) if len(group) > 1]


def test_a_product_on_the_cpu_imports_nothing_slow_that_it_does_not_use():
    code = "import sys, stratagemm as sg; sg.matmul([[1.0]], [[2.0]]); print(*sys.modules)"
    loaded = run(sys.executable, "-c", code).split()
    assert "stratagemm.strategy.generated" in loaded
    assert not [
        x for x in loaded if re.match(r"networkx|onnx|rich|typer|stratagemm.*(\.gpu$|cuda|tuning)", x)
    ]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_adds_one_name_and_works(source, tmp_path):
    copy, site, pip = tmp_path / "copy", tmp_path / "site", [sys.executable, "-m", "pip", "--quiet"]
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-C", copy]
        for arguments in (["init"], ["add", "."], ["commit", "--message=test"]):
            run(*git, *arguments)
        requirement = f"git+{copy.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, requirement)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "stratagemm"}

    for layer in LAYERS:  # a user's own modules may have the layers' names
        (tmp_path / f"{layer}.py").write_text("raise SystemExit('imported the wrong module')")
    code = f"""
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
import stratagemm
assert stratagemm.__file__.startswith({str(site)!r})
exec(open({str(ROOT / "examples/demo.py")!r}).read())
"""
    assert "Both agree" in run(
        sys.executable, "-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )


def test_a_file_of_tests_runs_alone_on_another_target():
    test = (
        ROOT / "tests/schedules/test_narrow.py::test_sums_too_long_for_int32_are_still_exact_as_other_types"
    )
    assert "failed" not in run(sys.executable, "-m", "pytest", test, env=os.environ | {"TEST_TARGET": "cuda"})
