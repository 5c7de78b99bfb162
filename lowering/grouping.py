"""Jobs for products that run from a roster: the members of a graph's groups, and segments."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..codegen.roster import work
from ..core.dtypes import INT64
from ..schedules.groups import drawing
from ..schedules.problem import Group, Listing, Member, Segments
from ..strategy.selection import Contest
from .jobs import Job
from .tensors import Dimension, Storage, in_arena

Choose = Callable[[Job, str, Any, Any], Contest]


def grouped(jobs: Sequence[Job], choose: Choose) -> Iterator[Job]:
    """Holds each member back until something needs its result, so that as many as can run together.

    `choose(job, op, problem, row)` holds a contest on a job's behalf, in which the row, if any, is forced.
    """
    waiting: dict[object, list[Job]] = {}
    unwritten: set[Storage] = set()

    def flushed() -> Iterator[Job]:
        for members in waiting.values():
            yield from _steps(members, choose)
        waiting.clear()
        unwritten.clear()

    for job in jobs:
        if any(tensor.storage in unwritten for tensor in job.tensors):
            yield from flushed()
        if not isinstance(job.contest.problem, Group) or job.empty:
            yield job
        elif job.op == "segment_matmul":
            yield from _steps([job], choose)
        else:
            (kind,), winner = job.contest.problem.kinds, job.contest.winner
            waiting.setdefault((winner, kind.a, kind.b, kind.sums), []).append(job)
            unwritten.add(job.tensors[2].storage)
    yield from flushed()


def _steps(jobs: Sequence[Job], choose: Choose) -> Iterator[Job]:
    """One writes the roster and the next runs it."""
    first, segments = jobs[0], None
    members = tuple(map(_member, jobs))
    count, total = len(members), sum(work(member.m, member.n, member.k) for member in members)
    if first.op == "segment_matmul":
        (member,), (weights, *_), (offsets,) = (
            members,
            first.tensors[1].dimensions,
            first.tensors[-1].dimensions,
        )
        segments = Segments(first.tensors[-1].dtype, offsets.stride, weights.stride * (weights.size > 1))
        count, total = weights.size + 2, total + min(weights.size, member.m) * work(1, member.n, member.k)
    cycles = drawing.cycles(total, members[0].kind.sums, first.contest.target.cpu)
    group = Group(tuple(dict.fromkeys(member.kind for member in members)), count, cycles)
    roster = in_arena(INT64, (Dimension(count, 0), Dimension(group.words, 0)))
    tensors = (roster, *(tensor for job in jobs for tensor in job.tensors))
    listing = Listing(group, members, first.contest.winner.provider == "llvm", segments)
    yield replace(
        first, op="roster", tensors=tensors, result=roster, contest=choose(first, "roster", listing, None)
    )
    contest = choose(first, first.op, group, first.contest.winner)
    yield replace(first, tensors=tensors, contest=contest, members=tuple(jobs))


def _member(job: Job) -> Member:
    a, _, c, *_ = tensors = job.tensors[: -1 if job.op == "segment_matmul" else None]
    (m, n), operands = c.shape, tuple(tensor.matrix() for tensor in tensors)
    return Member(m, n, a.shape[1], operands, job.contest.problem.kinds[0])
