"""The native function that Python calls: `entry(*inputs, out=None)`.

It describes its arrays in a key, finds the program for that key and runs it. Whatever else it is
given, and any key that it has not seen, goes to Python, which converts or raises.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..codegen.builder import Function, Unit
from ..codegen.values import BOOL, I64, PTR, WORD, Index, Value, choose, equal, select
from . import capi, pool
from .capi import ArrayField
from .program import ARENA, FIRST_ARRAY, Extent, Header, Program, StepField

ENTRY = "entry"
MAX_ARRAYS = 4096
_EXTENT = len(Extent._fields)


class Hooks(NamedTuple):
    """The entry's `self`. The functions take the entry's own arguments."""

    programs: dict[bytes, Program | None]
    look_up: Callable[
        ..., object
    ]  # their `get`. Without the GIL, a borrowed reference could be freed at once
    prepare: Callable[..., Program | None]  # None sends these arrays to `convert`
    promote: Callable[..., Program | None]  # for a program that has served its count of calls
    convert: Callable[..., Any]


def define(unit: Unit) -> None:
    Entry(unit.function(ENTRY, PTR, [PTR, PTR, I64, PTR])).emit()


class Entry:
    def __init__(self, f: Function) -> None:
        self.f = f
        self.hooks, self.inputs, self.input_count, self.keywords = f.parameters

    def emit(self) -> None:
        f = self.f
        out = f.variable(capi.known(f, "None"))
        for _ in f.when(self.keywords.compare("ne", 0)):
            self._convert_unless(equal(capi.tuple_size(self.keywords), 1))
            self._convert_unless(equal(capi.tuple_item(self.keywords, 0), capi.known(f, "out")))
            out.set(self.inputs.word(self.input_count, PTR))
        self.outputs = f.stack(WORD)
        self.outputs.store(out.get())
        program = self._find_program()
        words = capi.array_pointer(capi.field(program, Program, "words"), ArrayField.DATA)

        allocates = equal(out.get(), capi.known(f, "None"))
        for allocating in f.branch(allocates):
            if allocating:
                self.outputs.store(
                    capi.call(f, "PyObject_CallNoArgs", capi.field(program, Program, "allocate"))
                )
                self._leave_if(equal(self.outputs.load(PTR), 0), program)
            else:
                for _ in f.when(self._outputs_overlap(words)):
                    capi.call(f, "Py_DecRef", program)
                    f.finish(self._call_hook("convert"))
                capi.call(f, "Py_IncRef", out.get())
        result = self.outputs.load(PTR)

        space = self._workspace(program, words, result)
        step, status = self._run(words, space)
        capi.call(f, "Py_DecRef", space)
        for _ in f.when(status.compare("ne", 0)):
            numbers = [capi.call(f, "PyLong_FromLongLong", number) for number in (step, status)]
            self._leave_if(equal(numbers[0], 0) | equal(numbers[1], 0), *numbers, result, program)
            arguments = f.stack(2 * WORD)
            for position, number in enumerate(numbers):
                (arguments + position * WORD).store(number)
            capi.call(
                f, "PyObject_Vectorcall", capi.field(program, Program, "fail"), arguments, 2, f.value(0, PTR)
            )
            self._leave_if(True, *numbers, result, program)
        scalar = capi.field(program, Program, "gives_scalar").compare("ne", capi.known(f, "None")) & allocates
        capi.call(f, "Py_DecRef", program)
        for _ in f.when(scalar):
            item = capi.call(f, "PyObject_GetItem", result, capi.known(f, "()"))
            capi.call(f, "Py_DecRef", result)
            f.finish(item)
        f.finish(result)

    def _call_hook(self, name: str) -> Value:
        return self._call(capi.field(self.hooks, Hooks, name))

    def _call(self, hook: Value) -> Value:
        return capi.call(self.f, "PyObject_Vectorcall", hook, self.inputs, self.input_count, self.keywords)

    def _convert_unless(self, condition: Index) -> None:
        for _ in self.f.when(equal(condition, 0)):
            self.f.finish(self._call_hook("convert"))

    def _leave_if(self, failed: Index, *references: Value) -> None:
        """Passes on the exception that is set."""
        for _ in self.f.when(failed):
            for reference in references:
                capi.call(self.f, "Py_DecRef", reference)
            self.f.finish(0)

    def _array_count(self) -> Value:
        out = self.outputs.load(PTR)
        count = self.f.variable(self.input_count + select(equal(out, capi.known(self.f, "None")), 0, 1))
        for _ in self.f.when(capi.is_a(out, "tuple")):
            count.set(self.input_count + capi.tuple_size(out))
        return count.get()

    def _array(self, index: Index) -> Value:
        """The inputs are numbered first, and then the outputs."""
        out = self.outputs.load(PTR)
        outputs = choose(capi.is_a(out, "tuple"), out + capi.TUPLE_ITEMS, self.outputs)
        return choose(self.input_count > index, self.inputs, outputs + self.input_count * -WORD).word(
            index, PTR
        )

    def _arrays(self) -> Iterator[tuple[Index, Value]]:
        return ((index, self._array(index)) for index in self.f.range(self._array_count()))

    def _key(self) -> Value:
        f = self.f
        self._convert_unless(self._array_count() <= MAX_ARRAYS)
        length = f.variable(1)
        for _, array in self._arrays():
            self._convert_unless(capi.is_a(array, "ndarray"))
            length.set(length.get() + 2 + 2 * capi.array_int(array, ArrayField.RANK))
        key = capi.call(f, "PyBytes_FromStringAndSize", f.value(0, PTR), length.get() * WORD)
        self._leave_if(equal(key, 0))
        cursor = f.variable(capi.call(f, "PyBytes_AsString", key))

        def put(word: Index) -> None:
            cursor.get().store(word)
            cursor.set(cursor.get() + WORD)

        put(select(capi.is_a(self.outputs.load(PTR), "tuple"), ~self.input_count, self.input_count))
        for _, array in self._arrays():
            rank = capi.array_int(array, ArrayField.RANK)
            put(capi.dtype_word(array))
            put(capi.array_int(array, ArrayField.FLAGS) & (capi.ALIGNED | capi.WRITEABLE) | rank)
            for axis in f.range(rank):
                put(capi.array_pointer(array, ArrayField.SHAPE).word(axis))
                put(capi.array_pointer(array, ArrayField.STRIDES).word(axis))
        return key

    def _find_program(self) -> Value:
        """A reference of our own, as another thread may drop the dict's while the program runs."""
        f, key = self.f, self._key()
        arguments = f.stack(2 * WORD)
        arguments.store(key)
        (arguments + WORD).store(self.hooks)  # for "not found"
        look_up = capi.field(self.hooks, Hooks, "look_up")
        found = capi.call(f, "PyObject_Vectorcall", look_up, arguments, 2, f.value(0, PTR))
        self._leave_if(equal(found, 0), key)
        program, hook = f.variable(found), f.variable(f.value(0, PTR))
        for case in f.cases(equal(found, self.hooks), found.compare("ne", capi.known(f, "None"))):
            if case == 0:
                hook.set(capi.field(self.hooks, Hooks, "prepare"))
            elif case == 1:
                words = capi.array_pointer(capi.field(found, Program, "words"), ArrayField.DATA)
                left = words.word(Header.CALLS_LEFT)
                for _ in f.when(left > 0):  # writing always would take the cache line from the workers
                    (words + Header.CALLS_LEFT * WORD).store(left - 1)
                    hook.set(choose(equal(left, 1), capi.field(self.hooks, Hooks, "promote"), 0))
        for _ in f.when(hook.get().compare("ne", 0)):
            capi.call(f, "Py_DecRef", found)
            program.set(self._call(hook.get()))
            self._leave_if(equal(program.get(), 0), key)
            programs = capi.field(self.hooks, Hooks, "programs")
            stored = capi.call(f, "PyDict_SetItem", programs, key, program.get())
            self._leave_if(stored < 0, key, program.get())
        capi.call(f, "Py_DecRef", key)
        for _ in f.when(equal(program.get(), capi.known(f, "None"))):
            capi.call(f, "Py_DecRef", program.get())
            f.finish(self._call_hook("convert"))
        return program.get()

    def _outputs_overlap(self, words: Value) -> Value:
        """Whether an output's bytes meet those of any array before it, but for one that it replaces."""
        f = self.f

        def extent(index: Index) -> list[Value]:
            data = capi.array_pointer(self._array(index), ArrayField.DATA)
            start, end, replaceable = (
                words.word(Header.EXTENTS + _EXTENT * index + i) for i in range(_EXTENT)
            )
            return [data, data + start, data + end, replaceable > 0]

        overlap = f.variable(f.value(0, BOOL))
        for output in f.range(self.input_count, self._array_count()):
            data, start, end, _ = extent(output)
            for other in f.range(output):
                other_data, other_start, other_end, replaceable = extent(other)
                meets = start.compare("ult", other_end) & other_start.compare("ult", end)
                overlap.set(overlap.get() | meets & ~(replaceable & data.compare("eq", other_data)))
        return overlap.get()

    def _workspace(self, program: Value, words: Value, result: Value) -> Value:
        """A reference to this thread's workspace, or null if the program needs none."""
        f, needed = self.f, words.word(Header.WORKSPACE_BYTES)
        space = f.variable(f.value(0, PTR))
        for _ in f.when(needed > 0):
            holder = capi.field(program, Program, "workspace")
            space.set(capi.call(f, "PyObject_GetAttr", holder, capi.known(f, "buffer")))
            self._leave_if(equal(space.get(), 0), result, program)
            for _ in f.when(capi.array_pointer(space.get(), ArrayField.SHAPE).word(0) < needed):
                capi.call(f, "Py_DecRef", space.get())
                space.set(capi.call(f, "PyObject_CallNoArgs", capi.field(program, Program, "grow")))
                self._leave_if(equal(space.get(), 0), result, program)
        return space.get()

    def _run(self, words: Value, space: Value) -> tuple[Value, Value]:
        """The number and status of the last step that ran."""
        f, count = self.f, self._array_count()
        buffers = f.emit(PTR, f"alloca ptr, {count + FIRST_ARRAY}")
        buffers.store(0)
        arena = f.variable(space)
        for _ in f.when(space.compare("ne", 0)):
            arena.set(capi.array_pointer(space, ArrayField.DATA))
        (buffers + ARENA * WORD).store(arena.get())
        for index, array in self._arrays():
            (buffers + (FIRST_ARRAY + index) * WORD).store(capi.array_pointer(array, ArrayField.DATA))

        thread_state = f.variable(f.value(0, PTR))
        for _ in f.when(words.word(Header.RELEASES_GIL) > 0):
            thread_state.set(capi.call(f, "PyEval_SaveThread"))
        scratch, scratch_bytes = (
            arena.get() + words.word(Header.ARENA_BYTES),
            words.word(Header.SCRATCH_BYTES),
        )
        step, status = f.variable(words + (Header.EXTENTS + _EXTENT * count) * WORD), f.variable(0)
        latest = f.variable(0)
        for number in f.range(words.word(Header.STEPS)):
            for _ in f.when(equal(status.get(), 0)):
                latest.set(number)
                status.set(pool.run_step(f, step.get(), buffers, scratch, scratch_bytes))
                step.set(step.get() + step.get().word(StepField.WORDS) * WORD)
        for _ in f.when(thread_state.get().compare("ne", 0)):
            capi.call(f, "PyEval_RestoreThread", thread_state.get())
        return latest.get(), status.get()
