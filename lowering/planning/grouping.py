"""Jobs for products that run as one step: the members of a graph's groups, and segments."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...codegen.grid import Grid
from ...codegen.roster import work
from ...core import gpus
from ...core.dtypes import INT64
from ...schedules.common.problem import Group, Listing, Member, Products
from ...schedules.matmul.sharing import arithmetic_cycles
from ...strategy.implementation import GROUP_OPS
from ...strategy.selection import Selection
from .jobs import Job, segments_of
from .tensors import Dimension, Storage, in_arena

Choose = Callable[[Job, str, Any, Any], Selection]


def grouped(jobs: Sequence[Job], choose: Choose) -> Iterator[Job]:
    """`choose(job, op, problem, row)` selects an implementation for a job. The row, if any, is forced."""

    def key(job: Job) -> Hashable:
        (kind,) = job.selection.problem.kinds
        return job.selection.winner, kind.a, kind.b, kind.sums

    return _held_back(jobs, GROUP_OPS, key, lambda members: _steps(members, choose))


def grouped_on_gpu(jobs: Sequence[Job], choose: Choose) -> Iterator[Job]:
    def key(job: Job) -> Hashable:
        p, winner = job.selection.problem, job.selection.winner
        alone = choose(job, job.op, Products((p,)), winner).on_device(gpus.model(0))
        return winner, alone.kernel if isinstance(alone, Grid) else p.c.dtype

    def steps(members: Sequence[Job]) -> Iterator[Job]:
        first, problem = members[0], Products(tuple(job.selection.problem for job in members))
        tensors = tuple(tensor for job in members for tensor in job.tensors)
        selection = choose(first, first.op, problem, first.selection.winner)
        yield replace(first, tensors=tensors, selection=selection, members=tuple(members))

    return _held_back(jobs, ["grouped_matmul"], key, steps)


def _held_back(
    jobs: Sequence[Job],
    ops: Sequence[str],
    key: Callable[[Job], Hashable],
    steps: Callable[[Sequence[Job]], Iterator[Job]],
) -> Iterator[Job]:
    """Each member waits until something needs its result, so that as many as have one key run together.

    A formula of such a result waits too, and runs after them.
    """
    waiting: dict[Hashable, list[Job]] = {}
    following: list[Job] = []
    unwritten: set[Storage] = set()

    def flushed() -> Iterator[Job]:
        for members in waiting.values():
            yield from steps(members)
        yield from following
        for held in (waiting, following, unwritten):
            held.clear()

    for job in jobs:
        if any(tensor.storage in unwritten for tensor in job.tensors):
            if job.op == "pointwise":
                following.append(job)
                unwritten.add(job.tensors[-1].storage)
                continue
            yield from flushed()
        if job.op not in ops or job.empty:
            yield job
        elif job.op == "segment_matmul":
            yield from steps([job])
        else:
            waiting.setdefault(key(job), []).append(job)
            unwritten.add(job.tensors[2].storage)
    yield from flushed()


def _steps(jobs: Sequence[Job], choose: Choose) -> Iterator[Job]:
    """One writes the roster and the next runs it."""
    first, segments = jobs[0], None
    members = tuple(map(_member, jobs))
    count, total = len(members), sum(work(member.m, member.n, member.k) for member in members)
    if first.op == "segment_matmul":
        (member,), weights, segments = members, first.tensors[1].dimensions[0], segments_of(first.tensors)
        count, total = weights.size + 2, total + min(weights.size, member.m) * work(1, member.n, member.k)
    cycles = arithmetic_cycles(total, members[0].kind.sums, first.selection.target.cpu)
    group = Group(tuple(dict.fromkeys(member.kind for member in members)), count, cycles)
    roster = in_arena(INT64, (Dimension(count, 0), Dimension(group.words, 0)))
    tensors = (roster, *(tensor for job in jobs for tensor in job.tensors))
    listing = Listing(group, members, first.selection.winner.generated, segments)
    yield replace(
        first, op="roster", tensors=tensors, result=roster, selection=choose(first, "roster", listing, None)
    )
    selection = choose(first, first.op, group, first.selection.winner)
    yield replace(first, tensors=tensors, selection=selection, members=tuple(jobs))


def _member(job: Job) -> Member:
    a, _, c, *_ = tensors = job.tensors[: -1 if job.op == "segment_matmul" else None]
    (m, n), operands = c.shape, tuple(tensor.matrix() for tensor in tensors)
    return Member(m, n, a.shape[1], operands, job.selection.problem.kinds[0])
