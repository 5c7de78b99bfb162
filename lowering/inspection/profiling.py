"""Times each step of a program where it stands, between the steps before and after it."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ...core import arrays, timing
from ...core.dtypes import Array, parts
from ...core.target import Target
from ...core.timing import duration
from ...graph.ir import display
from ...runtime import loader, program, workspace
from ...runtime.cuda import device as devices
from ...runtime.cuda.program import DeviceProgram, Enqueue
from ...runtime.dispatcher import Dispatcher
from ...runtime.program import Header, Program, Step
from ...schedules.matmul import peak
from ...strategy.explanation import Explanation
from ..backends import device_linker, linker
from ..dispatching import GraphDispatcher
from ..planning import warm_up
from ..planning.jobs import Job
from ..planning.planner import Plan
from . import explaining
from .costs import flops

_SECONDS, _MOST_PASSES = 0.5, 200


@dataclass(frozen=True)
class Timing:
    name: str
    op: str
    implementation: str
    seconds: float
    gflops: float | None  # of products, attention and solves
    share_of_peak: float | None  # of those that sum floats on a CPU


@dataclass(frozen=True, repr=False)
class Profile:
    """The time of each step of one call. Print it, or take `to_dict()` or `html()`."""

    steps: list[Timing]
    peak_gflops: float | None  # in float32, on all the threads. float64 has half of it
    explanation: Explanation

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def to_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "peak_gflops": self.peak_gflops, "steps": [*map(asdict, self.steps)]}

    def html(self) -> str:
        return self.explanation.html()

    def _repr_html_(self) -> str:
        return self.explanation._repr_html_()

    def __str__(self) -> str:
        rows = [("step", "implementation", "time", "of call", "GFLOP/s", "of peak")]
        for step in self.steps:
            rates = (
                f"{step.gflops:.1f}" if step.gflops else "",
                f"{x:.0%}" if (x := step.share_of_peak) else "",
            )
            share = f"{step.seconds / self.seconds:.1%}"
            rows.append((display(step.name), step.implementation, duration(step.seconds), share, *rates))
        rows.append(("total", "", duration(self.seconds), "", "", ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                f"{text:{side}{width}}" for text, side, width in zip(row, "<<>>>>", widths, strict=True)
            ).rstrip()
            for row in rows
        ]
        peak_line = (
            [f"The measured peak is {self.peak_gflops:.0f} GFLOP/s in float32."] if self.peak_gflops else []
        )
        return "\n".join([*lines, *peak_line])

    __repr__ = __str__


def profile(dispatcher: GraphDispatcher, positional: tuple[Any, ...], named: dict[str, Any]) -> Profile:
    target = dispatcher.planner.target
    inputs = [*map(arrays.plain, dispatcher.viewed(positional, named, None, target.cpu.is_gpu)[0])]
    plan, one_pass = (_on_gpu if target.cpu.is_gpu else _on_cpu)(dispatcher, inputs)
    passes, end = [one_pass()], time.monotonic() + _SECONDS
    while len(passes) < 4 or (len(passes) < _MOST_PASSES and time.monotonic() < end):
        passes.append(one_pass())
    medians = iter([statistics.median(column) for column in zip(*passes[1:], strict=True)])
    seconds = [0.0 if job.empty else next(medians) for job in plan.jobs]
    top = None if target.cpu.is_gpu else _peak_gflops(target, linker.thread_count(target))
    explanation = explaining.explanation(target, plan, [])
    nodes = [replace(node, seconds=seconds[node.step]) for node in explanation.nodes]
    steps = [_timing(job, each, top) for job, each in zip(plan.jobs, seconds, strict=True) if not job.empty]
    return Profile(steps, top, replace(explanation, nodes=nodes))


def _timing(job: Job, seconds: float, top: float | None) -> Timing:
    gflops, share = flops(job) / seconds / 1e9 or None, None
    product = next((x for x in job.members or (job,) if flops(x)), None)
    if (
        gflops
        and top
        and product
        and (dtype := getattr(product.selection.problem, "dtype", product.tensors[0].dtype)).kind in "fcV"
    ):
        share = gflops / top * max(1, dtype.itemsize // parts(dtype) // 4)
    return Timing(job.name, job.op, job.selection.winner.name, seconds, gflops, share)


class _Fixed(Dispatcher):
    """Has the one program."""

    def __init__(self, fixed: Program, inputs: int, outputs: int) -> None:
        super().__init__([f"x{index}" for index in range(inputs)], outputs)
        self._program = fixed

    def check(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> None:
        """It was made for these arrays."""

    def build(self, inputs: Sequence[Array], outputs: Sequence[Array] | None, hot: bool) -> Program:
        return self._program


def _on_cpu(dispatcher: GraphDispatcher, inputs: list[Array]) -> tuple[Plan, Callable[[], list[float]]]:
    """Each step is a program of its own. They share the arena that the whole program has made."""
    plan = warm_up.steady_plan(*dispatcher.bind_call(inputs, None))
    whole, *singles = dispatcher.linker.programs_by_step(plan, len(inputs))
    out, counts = whole.allocate(), (len(inputs), dispatcher.output_count)
    first, *calls = (
        functools.partial(_Fixed(x, *counts).new_entry(), *inputs, out=out) for x in (whole, *singles)
    )
    first()
    return plan, lambda: [timing.sample(call, 1) for call in calls]


def _on_gpu(dispatcher: GraphDispatcher, inputs: list[Array]) -> tuple[Plan, Callable[[], list[float]]]:
    """Each step is waited for, so its time includes a launch."""
    plans, times = list[Plan](), list[float]()

    def waiting(bind: Any, device: devices.Device, addresses: Sequence[int]) -> Enqueue:
        enqueue = bind(device, addresses)

        def timed(stream: int) -> None:
            start = time.perf_counter()
            enqueue(stream)
            device.wait()
            times.append(time.perf_counter() - start)

        return timed

    def by_steps(plan: Plan, whole: DeviceProgram) -> DeviceProgram:
        plans.append(plan)
        steps = [step._replace(bind=functools.partial(waiting, step.bind)) for step in whole.steps]
        return replace(whole, steps=steps, replays=False)

    entry = device_linker.entry(dispatcher, dispatcher.planner.target, dispatcher.bind_call, by_steps)

    def one_pass() -> list[float]:
        times.clear()
        entry(*inputs)
        return list(times)

    one_pass()
    return plans[0], one_pass


@functools.cache
def _peak_gflops(target: Target, threads: int) -> float:
    launch, operations = peak.launch(target.cpu, threads)
    code = loader.load(launch.kernel, target.cpu, 2)
    words = program.encode([Step(code, (), launch)], [], 0, threads, 0)
    grow = functools.partial(workspace.shared.grow, int(words[Header.WORKSPACE_BYTES]), math.inf)
    entry = _Fixed(
        Program(words, tuple, workspace.shared, grow, None, lambda *_: None, code), 0, 0
    ).new_entry()
    timing.settle()
    return operations / timing.seconds(entry, 0.1, min) / 1e9
