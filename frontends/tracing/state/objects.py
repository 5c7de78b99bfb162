"""What an object leads to: all its items, and those of its attributes that any code has the name of."""

import collections
import io
import marshal
import operator
import types
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from ....runtime.routes import Register
from . import holders, libraries
from .holders import MISSING, Holder
from .libraries import is_library
from .reads import Read, State

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MOST_ATOMS = 32  # in a container, that are guarded one by one
_WITHOUT_REFERENCES = 2  # the version of `marshal` in which equal data gives equal bytes
_CONTAINERS = (tuple, list, dict, collections.deque, set, frozenset)
_COPIED = (list, dict, collections.OrderedDict, collections.defaultdict)
_PLAIN_BASES = ("object", "SimpleNamespace", "Namespace", "_AttributeHolder", "Generic", "Protocol", "ABC")
_REFLECTION = ("getattr", "vars", "__dict__", "__getattribute__", "asdict", "astuple", "attrgetter")
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_NEVER_RUN = ("__repr__", "__del__", "__init_subclass__", "__getstate__", "__setstate__", "__annotate_func__")


@dataclass(eq=False)
class _Namespace:
    """The attributes of an instance, a class or a module."""

    read: Read
    holder: Holder
    table: Register | None  # its `vars`
    is_whole: bool = False  # they are read by code that is not searched


class Objects:
    """An item's key among the children is a tuple of its own key, and an attribute's is its name."""

    def __init__(self, state: State) -> None:
        self._state, self._recorder = state, state.recorder
        self._namespaces: list[_Namespace] = []
        self._instances = collections.defaultdict[type, list[Register]](list)
        self._classes: set[type] = set()  # of the instances, and their bases
        self._named: set[type] = set()  # the classes that the function can call, and their bases

    def open_module(self, read: Read) -> None:
        read.can_be_replaced = type(read.value) is types.ModuleType
        self._add_fixed_namespace(read)

    def open_class(self, read: Read) -> None:
        self._named.update(read.value.__mro__)
        self._add_classes(read.value)

    def open_instance(self, read: Read) -> None:
        state, recorder, value, kind = self._state, self._recorder, read.value, type(read.value)
        library_bases = [base for base in kind.__mro__ if is_library(base.__module__)]
        if isinstance(value, _CONTAINERS):
            self._open_container(read)
            read.can_be_replaced = kind in _COPIED or (
                isinstance(value, tuple) and not holders.has_dict(value)
            )
        elif kind is not object and all(base.__name__ in _PLAIN_BASES for base in library_bases):
            read.can_be_replaced = not hasattr(kind, "__del__")
            self._instances[kind].append(read.register)
        elif kind.__weakrefoffset__:
            recorder.require_same_object(read.register)
        elif isinstance(value, Hashable):
            recorder.require_equal(read.register)
        else:
            recorder.require_is(read.register)
        if (
            isinstance(value, Iterator) and not isinstance(value, io.IOBase)
        ) or kind.__name__ == "SystemRandom":
            state.is_guarded = False
        if kind in (operator.attrgetter, operator.methodcaller):
            state.variables.read.add("attrgetter")
        if kind.__module__.startswith(libraries.OURS) or kind in _COPIED:
            return
        self._add_classes(kind)
        table = recorder.call(vars, read.register) if holders.has_dict(value) else None
        if table:
            recorder.require_equal(recorder.call(tuple, table))
        if table or holders.slots(kind):
            self._add_namespace(read, table, any(map(_reads_its_own_attributes, library_bases)))

    def follow_attributes(self) -> None:
        """Those that the code found so far has given a reason for."""
        state, recorder = self._state, self._recorder
        is_reflective = any(name in state.attributes or name in state.variables for name in _REFLECTION)
        for namespace in self._namespaces:
            read, slots = namespace.read, holders.slots(type(namespace.read.value))
            for name, value in (dict.fromkeys(slots, MISSING) | namespace.holder.before).items():
                if name in read.children or not self._is_wanted(namespace, name, value, is_reflective):
                    continue
                if namespace.table and name not in slots:
                    register = recorder.call(type(namespace.table.value).get, namespace.table, name, MISSING)
                else:
                    register = recorder.call(getattr, read.register, name, MISSING)
                read.children[name] = state.add(f"{read.path}.{name}", register)

    def keep_instances_apart(self) -> None:
        """The function may ask whether two are the same object."""
        for registers in self._instances.values():
            if len(registers) > 1:
                self._recorder.require_equal(self._recorder.call(_count_distinct, *registers))

    def _is_wanted(self, namespace: _Namespace, name: str, value: object, is_reflective: bool) -> bool:
        names, owner = self._state.attributes, namespace.read.value
        if not isinstance(name, str) or isinstance(
            value, types.MemberDescriptorType | types.GetSetDescriptorType
        ):
            return False
        if name.startswith("__") and name.endswith("__"):  # Python calls a class's without naming them
            is_method = isinstance(owner, type) and callable(value)
            if name in _CONSTRUCTORS:
                return is_method and (owner in self._named or self._can_make_instances)
            return name in names or (is_method and name not in _NEVER_RUN)
        if namespace.is_whole or is_reflective:
            return True
        return name in names and not self._state.is_tally(names, name, value)

    @property
    def _can_make_instances(self) -> bool:
        """Of a class that it does not name."""
        state = self._state
        has_class_method = any(type(read.value) is classmethod for read in state.reads)
        return (
            has_class_method
            or "type" in state.variables
            or any(x in state.attributes or x in state.variables for x in ("__class__", "replace"))
        )

    def _add_classes(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._classes and not is_library(base.__module__):
                self._classes.add(base)
                self._state.reads.append(read := Read(base.__name__, self._recorder.constant(base)))
                self._add_fixed_namespace(read)

    def _add_fixed_namespace(self, read: Read) -> None:
        """Of a class or a module. A new name in it could hide an inherited one."""
        table = self._recorder.constant(vars(read.value))
        self._recorder.require_equal(self._recorder.call(len, table))
        self._add_namespace(read, table)

    def _add_namespace(self, read: Read, table: Register | None, is_whole: bool = False) -> None:
        self._state.watch(read, holder := holders.Attributes(read.value))
        self._namespaces.append(_Namespace(read, holder, table, is_whole))

    def _open_container(self, read: Read) -> None:
        state, recorder, is_dict = self._state, self._recorder, isinstance(read.value, dict)
        holder, items = holders.Items(read.value), read.register
        if type(read.value) is not tuple:  # a copy, as another thread may be changing it
            items = recorder.call(dict if is_dict else tuple, items)
            state.watch(read, holder)
        if len(holder.before) > _MOST_ATOMS and _is_plain_data(items.value):
            recorder.require_equal(recorder.call(marshal.dumps, items, _WITHOUT_REFERENCES))
            return
        recorder.require_equal(recorder.call(tuple if is_dict else len, items))
        for key in items.value if is_dict else range(len(items.value)):
            if state.is_too_large:
                return
            shown = repr(key) if type(key) in _ATOMS else "..."
            state.add_child(
                read, (key,), f"{read.path}[{shown}]", recorder.call(operator.getitem, items, key)
            )
            if type(key) not in _ATOMS:  # it may be looked up by its identity
                state.add_fixed(f"a key of {read.path}", recorder.constant(key))


def _is_plain_data(thing: Any, depth: int = 4) -> bool:
    """Numbers and text, in a few levels of containers."""
    if type(thing) not in (tuple, list, dict) or not depth:
        return type(thing) in _ATOMS
    items = (*thing, *thing.values()) if type(thing) is dict else thing
    return all(_is_plain_data(item, depth - 1) for item in items)


def _count_distinct(*things: object) -> int:
    return len(set(map(id, things)))


def _reads_its_own_attributes(kind: type) -> bool:
    """Of a library's class."""
    methods = (vars(kind).get(name) for name in ("__getattr__", "__getitem__", "__call__"))
    return not libraries.is_standard(kind.__module__) or any(
        isinstance(x, types.FunctionType) for x in methods
    )
