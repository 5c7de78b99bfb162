"""Joins neighbouring jobs on one stack of small matrices, so that the values between them stay in L1."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...runtime.program import aligned
from ...schedules.common.problem import Pointwise, Product, merged
from ...schedules.common.worklist import batch_arguments
from ...schedules.matmul import small
from ...schedules.matmul.chain import Stage, Stages
from ...strategy.selection import Selection
from .jobs import Job
from .problems import batch_axes, matrices
from .tensors import Storage, Tensor

MAX_EXTENT = 32
MOST_STAGES = 12


def chained(jobs: Sequence[Job], choose: Callable[[Job, str, Any], Selection]) -> Iterator[Job]:
    """`choose(job, op, problem)` selects an implementation on a job's behalf."""
    last_use = {tensor.storage: index for index, job in enumerate(jobs) for tensor in job.tensors}
    first_use = {tensor.storage: index for index, job in [*enumerate(jobs)][::-1] for tensor in job.tensors}
    run: list[Job] = []

    def flushed(end: int) -> Iterator[Job]:
        inner = [job.result.storage for job in run if job.result and job.result.storage.in_arena]
        inner = [
            storage for storage in inner if end - len(run) <= first_use[storage] <= last_use[storage] < end
        ]
        members = [_alone(job, choose) for job in run] if inner and len(run) > 1 else []
        if members and all(members):
            yield _chain([member for member in members if member], inner, choose)
        else:
            yield from run
        run.clear()

    for index, job in enumerate(jobs):
        if run and not (_suits(job) and len(run) < MOST_STAGES and _follows(job, run)):
            yield from flushed(index)
        if _suits(job):
            run.append(job)
        else:
            yield job
    yield from flushed(len(jobs))


def _suits(job: Job) -> bool:
    if job.op not in ("batch_matmul", "pointwise") or job.empty or not job.selection.winner.generated:
        return False
    if job.selection.winner.vectorises_batch:
        return False
    sides = [side for tensor in job.tensors for side in tensor.dimensions[-2:]]
    stacked = job.tensors[-1].rank > 2 and not all(side.trivial for side in job.tensors[-1].dimensions[:-2])
    return stacked and all(
        side.size_fixed and side.stride_fixed and side.size <= MAX_EXTENT for side in sides
    )


def _follows(job: Job, run: Sequence[Job]) -> bool:
    """Whether each of its items needs only the same item of the run's results."""
    if job.tensors[0].shape[:-2] != run[0].tensors[0].shape[:-2]:
        return False
    written = {earlier.result.storage: earlier.result for earlier in run if earlier.result}
    return all(
        _within_item(tensor, written[tensor.storage]) for tensor in job.tensors if tensor.storage in written
    )


def _within_item(tensor: Tensor, whole: Tensor) -> bool:
    batch = whole.dimensions[:-2]
    packed = all(side.trivial or abs(side.stride) >= _item_bytes(whole) for side in batch)
    same = all(
        side.trivial or side.stride == other for side, other in zip(batch, tensor.strides, strict=False)
    )
    ends = [(side.size - 1) * side.stride for side in tensor.dimensions[-2:]]
    low, high = (tensor.offset - whole.offset + sum(pick(end, 0) for end in ends) for pick in (min, max))
    return packed and same and 0 <= low <= high < _item_bytes(whole)


def _item_bytes(tensor: Tensor) -> int:
    return tensor.shape[-2] * tensor.shape[-1] * tensor.dtype.itemsize


def _alone(job: Job, choose: Callable[[Job, str, Any], Selection]) -> Job | None:
    """The job for one item, if its kernel then has no dynamic numbers and gives the same bits."""
    problem, one = job.selection.problem, merged((), len(job.tensors))
    if isinstance(problem, Product):
        extras = tuple(extra._replace(fixed=True) for extra in problem.extras)
        selection = choose(job, job.op, replace(problem, axes=one, extras=extras, weights="no"))
        same_order = selection.winner.sums_along_k == job.selection.winner.sums_along_k
        if not (same_order and small.rounds_alike(problem)):
            return None
    else:
        selection = choose(
            job, job.op, Pointwise(problem.formula, *matrices(job.tensors)[:3], one, True, problem.triangle)
        )
    launch = selection.launch(1)
    fits = (
        launch
        and launch.arguments == batch_arguments(one)
        and launch.tasks == 1
        and selection.winner.generated
    )
    return replace(job, selection=selection) if fits else None


def _chain(
    members: Sequence[Job], inner: Sequence[Storage], choose: Callable[[Job, str, Any], Selection]
) -> Job:
    offsets, size = dict[Storage, int](), 0
    for member in members:
        assert member.result
        # A result that is stored in another order keeps its place in the arena.
        if member.result.storage in inner and _within_item(member.result, member.result):
            offsets[member.result.storage], size = size, size + aligned(_item_bytes(member.result))
    outer: dict[tuple[object, ...], tuple[int, Tensor]] = {}

    def place(tensor: Tensor) -> tuple[int | None, int]:
        if tensor.storage in offsets:
            return None, offsets[tensor.storage] + tensor.offset
        return outer.setdefault((tensor.storage, tensor.offset, tensor.strides[:-2]), (len(outer), tensor))[
            0
        ], 0

    launches = [launch for member in members if (launch := member.selection.launch(1))]
    stages = tuple(
        Stage(launch.kernel, tuple(place(member.tensors[index]) for index in launch.order))
        for member, launch in zip(members, launches, strict=True)
    )
    tensors, last = tuple(tensor for _, tensor in outer.values()), members[-1]
    scratch, cycles = (
        max(launch.scratch_bytes for launch in launches),
        sum(launch.cycles for launch in launches),
    )
    guide = max(range(len(tensors)), key=lambda index: sum(map(bool, tensors[index].strides[:-2])))
    selection = choose(last, "chain", Stages(stages, batch_axes(tensors, guide), size, scratch, cycles))
    return replace(last, op="chain", tensors=tensors, selection=selection, members=tuple(members))
