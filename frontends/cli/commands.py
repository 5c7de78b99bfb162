"""The `stratagemm` command."""

import json
import re
import sys
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from threadpoolctl import threadpool_limits

from ...core.dtypes import Array
from ...core.errors import ArgumentError, Error, ShapeError
from ...core.target import Target
from ...graph.ir import Graph
from ...graph.ops import products
from ...lowering import saving
from ...lowering.inspection.explaining import explain_sizes
from ...lowering.module import DEFAULT_BUDGET, compile
from ...lowering.planning.planner import Planner
from ...lowering.saving.container import replacing
from ...strategy.explanation import Explanation
from ..onnx import from_onnx
from ..settings import set_num_threads
from . import doctor as checkup
from . import models
from .aocl import files, running
from .bench import time_product

app = typer.Typer(
    help="A tensor compiler for batched matrix products.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Second = Annotated[str | None, typer.Argument(help="The second operand's shape.")]
DTypeName = Annotated[str, typer.Option(help="Such as float32, complex128, bfloat16 or int32.")]
TargetText = Annotated[str, typer.Option(help='Such as "llvm -libs=mkl,cblas".')]
TransposeA = Annotated[bool, typer.Option("--transpose-a", help="Swap the first operand's last two axes.")]
TransposeB = Annotated[bool, typer.Option("--transpose-b", help="Swap the second operand's last two axes.")]
Sizes = Annotated[
    list[str] | None, typer.Option(help="A named size's value, as batch=8. Repeat it for others.")
]
Model = Annotated[Path, typer.Argument(help="An ONNX file, or a saved module.")]
Subject = Annotated[
    str, typer.Argument(help="A model, or the first operand's shape: 12x128x64 or batch,128,64.")
]
OwnTarget = Annotated[str | None, typer.Option(help='Such as "llvm -libs=mkl". A saved module has its own.')]
Threads = Annotated[int | None, typer.Option(help="How many to use.")]
Budget = Annotated[float, typer.Option(help="The most seconds to spend on tuning.")]
Html = Annotated[Path | None, typer.Option("--html", help="Write the report as a web page, in this file.")]
Full = Annotated[bool, typer.Option("--full", help="List every candidate, even in a large graph.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Show the CPU, the threads, the cache, and which libraries were found."""
    found = checkup.report()
    print(json.dumps(found, indent=2) if as_json else checkup.describe(found))


@app.command()
def explain(
    a: Subject,
    b: Second = None,
    dtype: DTypeName = "float32",
    target: OwnTarget = None,
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    size: Sizes = None,
    full: Full = False,
    html: Html = None,
    as_json: AsJson = False,
) -> None:
    """Show which implementation would serve each node of a model, or A @ B, and why. Compiles nothing."""
    if b is None and saving.is_saved(a):
        planner = saving.load(a, target)
    else:
        graph = from_onnx(a) if b is None else _graph(a, b, dtype, transpose_a, transpose_b)
        planner = Planner(graph, Target.parse(target or "llvm"))
    _show(explain_sizes(planner, _sizes(size)), full, html, as_json)


@app.command()
def tune(
    a: Subject,
    b: Second = None,
    dtype: DTypeName = "float32",
    target: TargetText = "llvm",
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    size: Sizes = None,
    budget: Budget = DEFAULT_BUDGET,
    threads: Threads = None,
    full: Full = False,
    html: Html = None,
    as_json: AsJson = False,
) -> None:
    """Time every candidate for each node of a model, or A @ B. Later tuning reuses the results."""
    set_num_threads(threads)
    wanted = _sizes(size) or True
    if b is None:
        module = models.opened(Path(a), target, wanted, budget)
    else:
        module = compile(_graph(a, b, dtype, transpose_a, transpose_b), target, tune=wanted, budget=budget)
    _show(module.explain(), full, html, as_json)


@app.command("compile")
def compile_model(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    target: OwnTarget = None,
    tunes: Annotated[bool, typer.Option("--tune", help="Time the candidates, and keep the choices.")] = False,
    size: Sizes = None,
    budget: Budget = DEFAULT_BUDGET,
    threads: Threads = None,
) -> None:
    """Compile a model, and save it as one file that needs no onnx to load."""
    if size and not tunes:
        raise ArgumentError("--size is for --tune. A saved module serves every size")
    models.refuse_to_replace(output, "--output", models.is_module)
    set_num_threads(threads)
    models.opened(model, target, tunes and (_sizes(size) or True), budget).save(output)
    print(f"Wrote {output}, of {output.stat().st_size / 1e6:.1f} MB.")


@app.command()
def run(
    model: Model,
    given: Annotated[
        list[str] | None,
        typer.Option("--input", help="NAME=FILE.npy, or an .npz file of inputs. Others are made up."),
    ] = None,
    size: Sizes = None,
    output: Annotated[Path | None, typer.Option(help="Save the results in this .npz file.")] = None,
    target: OwnTarget = None,
    threads: Threads = None,
    profiles: Annotated[bool, typer.Option("--profile", help="Time each step.")] = False,
    html: Html = None,
    as_json: AsJson = False,
) -> None:
    """Compile a model, run it, and show its results' shapes and its time."""
    set_num_threads(threads)
    models.refuse_to_replace(html, "--html", models.is_report)
    report, profile = models.run(model, target, given or [], _sizes(size), output, profiles or bool(html))
    if html:
        _write_page(profile.explanation, html)
    print(json.dumps(report, indent=2) if as_json else f"{profile}\n" * profiles + models.describe(report))


def _show(explanation: Explanation, full: bool, html: Path | None, as_json: bool) -> None:
    if html:
        _write_page(explanation, html)
    print(
        json.dumps(explanation.to_dict(), indent=2)
        if as_json
        else f"Wrote {html}."
        if html
        else explanation.text(full)
    )


def _write_page(explanation: Explanation, path: Path) -> None:
    models.refuse_to_replace(path, "--html", models.is_report)
    with replacing(path) as file:
        file.write(explanation.html().encode())


def _sizes(texts: list[str] | None) -> dict[str, int]:
    matches = {text: re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,18})\s*", text) for text in texts or ()}
    for text in (text for text, match in matches.items() if not match):
        raise ShapeError(f"cannot read the size {text!r}. Write it as batch=8")
    return {match[1]: int(match[2]) for match in matches.values() if match}


@app.command()
def bench(
    a: Annotated[
        str, typer.Argument(help="An AOCL benchmark file, or the first operand's shape: 12x128x64.")
    ],
    b: Second = None,
    check: Annotated[
        bool, typer.Option("--check", help="Compare a file's results with a reference instead.")
    ] = False,
    dtype: DTypeName = "float32",
    target: TargetText = "llvm",
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    threads: Annotated[int | None, typer.Option(help="For every implementation, NumPy's included.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time the problems in a file, or every implementation that accepts A @ B beside NumPy."""

    def reference(x: Array, y: Array, out: Any = None) -> Array:
        result: Array = np.matmul(x.mT if transpose_a else x, y.mT if transpose_b else y, out=out)
        return result

    set_num_threads(threads)
    if b is None:
        _bench_file(Path(a), Target.parse(target), check, as_json)
        return
    if check:
        raise ArgumentError(
            "--check is for a file. A product of two shapes is always checked before it is timed"
        )
    graph, timings = _graph(a, b, dtype, transpose_a, transpose_b), []
    # The spinner's own thread would disturb the timing if it redrew often.
    with (
        Console(stderr=True).status("Timing", refresh_per_second=2) as status,
        threadpool_limits(threads, "blas"),
    ):
        for timing in time_product(graph, target, reference):
            timings.append(timing)
            status.update(f"Timed {timing.implementation}")
    if as_json:
        print(json.dumps([asdict(timing) for timing in timings], indent=2))
        return
    table = Table("implementation", box=None)
    for heading in ("microseconds", "GFLOP/s", "against NumPy"):
        table.add_column(heading, justify="right")
    for timing in timings:
        figures = (
            f"{timing.seconds * 1e6:,.2f}",
            f"{timing.gflops:.1f}",
            f"{timings[-1].seconds / timing.seconds:.2f}x",
        )
        table.add_row(f"{'*' if timing.chosen else ' '} {timing.implementation}", *figures)
    Console().print(table)


def _bench_file(path: Path, target: Target, check: bool, as_json: bool) -> None:
    blocks, results = files.read(path), []
    running.refuse_what_cannot_fit(blocks, check)
    total, line = sum(len(block.types) or 1 for block in blocks), "{:>5}  {:17} {:>8}  {:21} {:>8}  {}"
    if not as_json:
        print(
            line.format(
                "line", "type", "problems", "implementation", "check" if check else "Gops", ""
            ).rstrip()
        )
    console = Console(stderr=True)
    # It is redrawn only between runs, so that it cannot disturb them.
    with Progress(
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    ) as progress:
        bar = progress.add_task("Checking" if check else "Timing", total=total)
        for result in running.run(blocks, target, check):
            results.append(result)
            progress.update(bar, advance=1, refresh=True)
            figure = result.status if result.gops is None else f"{result.gops:.1f}"
            if not as_json:
                fields = (
                    result.line,
                    result.type,
                    result.problems,
                    result.implementation,
                    figure,
                    result.detail,
                )
                print(line.format(*fields).rstrip(), flush=True)
    if as_json:
        print(json.dumps([asdict(result) for result in results], indent=2))
    if failed := sum(result.status == "mismatch" for result in results):
        raise Error(f"{failed} of {len(results)} checks failed")


def parse_shape(text: str) -> tuple[int | str, ...]:
    inner = text.strip().strip("[]()")
    # Between commas a name may contain an x.
    pieces = inner.removesuffix(",").split(",") if "," in inner else re.split("[xX*\u00d7]", inner)
    sizes = [piece.strip() for piece in pieces]
    if not all(re.fullmatch(r"[0-9]{1,18}|[^\W\d]\w*", size) for size in sizes):
        raise ShapeError(f"cannot read the shape {text!r}. Write it as 12x128x64 or batch,128,64")
    return tuple(int(size) if size.isdecimal() else size for size in sizes)


def _graph(a: str, b: str, dtype: str, transpose_a: bool, transpose_b: bool) -> Graph:
    graph = Graph()
    x, y = (graph.input(name, parse_shape(text), dtype.lower()) for name, text in (("a", a), ("b", b)))
    graph.output("product", products.matmul(x.mT if transpose_a else x, y.mT if transpose_b else y))
    return graph


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app()
    except Error as error:
        sys.exit(f"error: {error}")
