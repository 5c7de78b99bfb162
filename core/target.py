"""Targets, as strings such as `llvm -libs=mkl -mcpu=znver3`, as dicts or as JSON."""

import functools
import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import cpus, gpus
from .errors import TargetError, unknown

LIBRARIES = {"llvm": ("mkl", "cblas"), "cuda": ("cublas", "cudnn")}
_LABELS = ("keys", "device", "model")
OPTIONS = {
    "llvm": ("libs", "mcpu", "mattr", "mtriple", "num-cores", "opt-level", *_LABELS),
    "cuda": ("libs", "arch", "opt-level", *_LABELS),
}
MAX_THREADS = 256
MAX_LENGTH = 10_000

_PLATFORMS = {"linux": "unknown-linux-gnu", "darwin": "apple-darwin", "macos": "apple-darwin"}


@dataclass(frozen=True)
class Target:
    """Where a module runs and which libraries it may call. Make one with `Target.parse`."""

    kind: str
    libs: tuple[str, ...]
    cpu: cpus.CPU  # or GPU
    num_cores: int | None
    opt_level: int
    text: str

    def __str__(self) -> str:
        return self.text

    def without(self, *options: str) -> Target:
        kind, given = _read(self.text)
        return Target.parse({"kind": kind} | {key: x for key, x in given.items() if key not in options})

    @staticmethod
    def parse(description: TargetLike) -> Target:
        if isinstance(description, Target):
            return description
        return _parsed_text(description) if isinstance(description, str) else Target._parsed(description)

    @staticmethod
    def _parsed(description: object) -> Target:
        kind, options = _read(description)
        libs = _items(options.get("libs", ""))
        for library in libs:
            if library not in LIBRARIES[kind]:
                raise TargetError(unknown(f"{kind} library", library, LIBRARIES[kind]))
            if libs.count(library) > 1:
                raise TargetError(f"-libs names {library} twice")
        opt_level = _number(options, "opt-level", 0, 3)
        text = " ".join([kind, *(f"-{key}={shlex.quote(value)}" for key, value in options.items())])
        _check_length(text)  # a saved module is loaded with this text
        return Target(
            kind=kind,
            libs=libs,
            cpu=gpus.named(options.get("arch")) if kind == "cuda" else _cpu(options),
            num_cores=_number(options, "num-cores", 1, MAX_THREADS),
            opt_level=2 if opt_level is None else opt_level,
            text=text,
        )


_parsed_text = functools.lru_cache(maxsize=256)(Target._parsed)
type TargetLike = Target | str | Mapping[str, Any]


def _read(description: object) -> tuple[str, dict[str, str]]:
    """The kind and the options of any form, each option known and given once."""
    if isinstance(description, str):
        _check_length(description)
        pairs = list(_from_json(description) if "{" in description.lstrip()[:1] else _from_words(description))
    elif isinstance(description, Mapping):
        pairs = list(description.items())
    else:
        raise TargetError(
            f"a target is a string such as 'llvm -libs=mkl' or a dict, got {_text(description, repr)}"
        )
    options: dict[str, str] = {}
    for key, value in pairs:
        name = _text(key).lower().replace("_", "-")
        if name in options:
            raise TargetError(f"the target gives -{name} twice. Join lists with commas: -libs=mkl,cblas")
        text = ",".join(map(_text, value)) if isinstance(value, list | tuple) else _text(value)
        options[name] = text if name in _LABELS else text.strip().lower()
    kind = options.pop("kind", "")
    if kind not in OPTIONS:
        raise TargetError(unknown("target kind", kind, OPTIONS))
    for name in options:
        if name not in OPTIONS[kind]:
            raise TargetError(unknown(f"{kind} option", f"-{name}", (f"-{key}" for key in OPTIONS[kind])))
    return kind, options


def _check_length(text: str) -> None:
    if len(text) > MAX_LENGTH:
        raise TargetError(f"the target is longer than the limit of {MAX_LENGTH} characters")


def _text(thing: object, form: Callable[[object], str] = str) -> str:
    try:
        return form(thing)
    except ValueError, RecursionError:
        raise TargetError(f"the target holds a {type(thing).__name__} that is too large to read") from None


def _from_json(text: str) -> list[tuple[str, Any]]:
    try:
        return list(json.loads(text, object_pairs_hook=list))
    except (ValueError, RecursionError) as error:
        raise TargetError(f"the target is not valid JSON: {error}") from None


def _from_words(text: str) -> Iterator[tuple[str, str]]:
    try:
        # People put spaces after commas and round "=", and paste unusual spaces from web pages.
        words = iter(shlex.split(re.sub(r" ?(=|,(?! ?-[\w-]+ ?=)) ?", r"\1", " ".join(text.split()))))
    except ValueError as error:
        raise TargetError(f"cannot read the target {text!r}: {error}") from None
    yield "kind", next(words, "")
    for word in words:
        if not word.startswith("-"):
            raise TargetError(f"expected an option such as -libs=mkl in the target, got {word!r}")
        key, equals, value = word.removeprefix("-").removeprefix("-").partition("=")
        if not equals and not (value := next(words, "")):
            raise TargetError(f"the target option -{key} needs a value")
        yield key, value


def _items(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def _number(options: Mapping[str, str], key: str, least: int, most: int) -> int | None:
    if key not in options:
        return None
    if not re.fullmatch(r"[0-9]{1,9}", options[key]) or not least <= int(options[key]) <= most:
        raise TargetError(f"-{key} must be a whole number from {least} to {most}, got {options[key]!r}")
    return int(options[key])


def _cpu(options: Mapping[str, str]) -> cpus.CPU:
    here, name = cpus.host(), options.get("mcpu")
    if "mtriple" in options:
        triple = _triple(options["mtriple"])
    else:
        owners = [architecture for architecture, models in cpus.MODELS.items() if name in models]
        triple = here.triple if not owners or here.architecture in owners else _triple(owners[0])
    if triple == here.triple and name in (None, "native"):
        cpu = here
    elif name == "native":
        raise TargetError(f"-mcpu=native means this {here.triple} machine, but -mtriple is {triple}")
    else:
        cpu = cpus.model(triple, cpus.GENERIC[cpus.architecture_of(triple)] if name is None else name)
    for switch in _items(options.get("mattr", "")):
        cpu = cpu.switched(switch[1:] if switch[0] in "+-" else switch, on=switch[0] != "-")
    return cpu


def _triple(text: str) -> str:
    """One of the few triples that are known to work: LLVM aborts the process on some others."""
    here, architecture = cpus.host(), cpus.architecture_of(text)
    if architecture not in cpus.FEATURES:
        raise TargetError(unknown("architecture in -mtriple", architecture, cpus.FEATURES))
    platform = _platform(text if "-" in text else here.triple)
    if (architecture, platform) == (here.architecture, _platform(here.triple)):
        return here.triple
    return f"{architecture}-{platform}"


def _platform(triple: str) -> str:
    for system, platform in _PLATFORMS.items():
        if system in triple:
            return platform
    raise TargetError(unknown("system in -mtriple", triple, _PLATFORMS))
