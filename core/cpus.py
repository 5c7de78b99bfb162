"""What is known about CPUs: their features, vector registers and caches."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import llvmlite.binding as llvm

from . import signals
from .errors import TargetError, UnavailableError, unknown

# The features that generated code may use, each with those that it builds on. LLVM is told of these
# alone, so comparing two sets of them says exactly whether code for one CPU runs on another.
FEATURES: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "sse2": (),
        "sse3": ("sse2",),
        "ssse3": ("sse3",),
        "sse4.1": ("ssse3",),
        "sse4.2": ("sse4.1",),
        "avx": ("sse4.2",),
        "avx2": ("avx",),
        "fma": ("avx",),
        "f16c": ("avx",),
        "avxvnni": ("avx2",),
        "avx512f": ("avx2", "fma", "f16c"),
        "avx512bw": ("avx512f",),
        "avx512dq": ("avx512f",),
        "avx512vl": ("avx512f",),
        "avx512vnni": ("avx512bw",),
        "avx512bf16": ("avx512bw",),
    },
    "aarch64": {"neon": (), "dotprod": ("neon",)},
}
BASELINE = {"x86_64": "sse2", "aarch64": "neon"}
GENERIC = {"x86_64": "x86-64", "aarch64": "generic"}

# Accepted in `-mattr` and of no effect on the kernels.
OTHER_FEATURES = {
    "x86_64": "sse sse4a popcnt lzcnt bmi bmi2 adx aes movbe cx16 fma4 avx512cd "
    "avx512fp16 avx512vbmi avx512vbmi2 avx512ifma amx-tile amx-int8 amx-bf16",
    "aarch64": "fp-armv8 crc crypto aes sha2 lse fullfp16 fp16fml i8mm bf16 sve sve2 sme "
    "v8a v8.1a v8.2a v8.3a v8.4a v8.5a v8.6a v9a",
}

_FAMILIES = (
    ("x86_64", "sse2", "x86-64 generic k8"),
    ("x86_64", "ssse3", "core2"),
    ("x86_64", "sse4.2", "x86-64-v2 nehalem corei7 westmere silvermont goldmont tremont"),
    ("x86_64", "avx", "sandybridge corei7-avx"),
    ("x86_64", "avx f16c", "ivybridge core-avx-i"),
    ("x86_64", "avx2 fma f16c", "x86-64-v3 haswell core-avx2 broadwell skylake znver1 znver2 znver3"),
    (
        "x86_64",
        "avxvnni fma f16c",
        "alderlake raptorlake meteorlake arrowlake lunarlake pantherlake sierraforest",
    ),
    ("x86_64", "avx512bw avx512dq avx512vl", "x86-64-v4 skylake-avx512 skx cannonlake"),
    (
        "x86_64",
        "avx512vnni avx512dq avx512vl",
        "cascadelake icelake-client icelake-server tigerlake rocketlake",
    ),
    (
        "x86_64",
        "avx512vnni avx512bf16 avx512dq avx512vl",
        "cooperlake sapphirerapids emeraldrapids graniterapids znver4 znver5",
    ),
    ("aarch64", "neon", "generic cortex-a53 cortex-a57 cortex-a72 cortex-a73"),
    (
        "aarch64",
        "dotprod",
        "cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a710 cortex-x1 cortex-x2 neoverse-n1 "
        "neoverse-n2 neoverse-v1 neoverse-v2 ampere1 grace apple-m1 apple-m2 apple-m3 apple-m4",
    ),
)
MODELS = {
    architecture: {
        name: features.split()
        for family, features, names in _FAMILIES
        if family == architecture
        for name in names.split()
    }
    for architecture in FEATURES
}


@dataclass(frozen=True)
class CPU:
    triple: str
    name: str
    features: tuple[str, ...]
    l1_bytes: int = 32 * 1024
    l2_bytes: int = 512 * 1024
    is_gpu: ClassVar[bool] = False

    @property
    def architecture(self) -> str:
        return architecture_of(self.triple)

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if "avx512f" in self.features or "neon" in self.features else 16

    @property
    def fuses_multiply_add(self) -> bool:
        return "fma" in self.features or "neon" in self.features

    @property
    def stalls_on_large_tiles(self) -> bool:
        """Whether storing ten or more running sums at once stalls the pipeline, as measured on Zen 3."""
        return self.name in ("znver2", "znver3")

    @property
    def datapath_bytes(self) -> int:
        """Zen 4 works on a 512-bit vector in two turns, so a 256-bit one takes half as long."""
        return min(self.vector_bytes, 32) if self.name == "znver4" else self.vector_bytes

    def switched(self, feature: str, on: bool) -> CPU:
        """This CPU with a feature and all that it needs, or without it and all that needs it."""
        architecture = self.architecture
        if feature not in FEATURES[architecture]:
            known = {*FEATURES[architecture], *OTHER_FEATURES[architecture].split()}
            if architecture == host().architecture:
                known |= set(_host_features())
            if feature not in known:
                raise TargetError(unknown(f"{architecture} feature", feature, known))
            return self
        if on:
            return replace(self, features=_with_prerequisites(architecture, [*self.features, feature]))
        if feature == BASELINE[architecture]:
            raise TargetError(f"{feature} cannot be turned off: every {architecture} kernel needs it")
        kept = (name for name in self.features if feature not in _with_prerequisites(architecture, [name]))
        return replace(self, features=tuple(kept))

    def missing_here(self) -> str | None:
        """What this machine lacks to run code for this CPU, if anything."""
        here = host()
        if self.triple != here.triple:
            return f"it is built for {self.triple} and this machine is {here.triple}"
        missing = [feature for feature in self.features if feature not in here.features]
        return f"this CPU ({here.name}) lacks {', '.join(missing)}" if missing else None


def architecture_of(triple: str) -> str:
    first = triple.partition("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(first, first)


def model(triple: str, name: str) -> CPU:
    """The CPU that LLVM knows by this name."""
    architecture = architecture_of(triple)
    if name not in MODELS[architecture]:
        raise TargetError(unknown(f"{architecture} CPU", name, [*MODELS[architecture], "native"]))
    return CPU(triple, name, _with_prerequisites(architecture, MODELS[architecture][name]))


@functools.cache
def host() -> CPU:
    triple = llvm.get_process_triple()
    architecture = architecture_of(triple)
    if architecture not in FEATURES:
        raise UnavailableError(f"stratagemm runs on {' and '.join(FEATURES)}; this machine is {triple}")
    present = [name for name in FEATURES[architecture] if _host_features().get(name)]
    if architecture == "aarch64":  # LLVM lists few of their features, and on macOS none
        present += MODELS[architecture].get(llvm.get_host_cpu_name(), [])
    features = _with_prerequisites(architecture, [BASELINE[architecture], *present])
    cpu = CPU(triple, llvm.get_host_cpu_name(), features)
    return replace(cpu, l1_bytes=_cache_bytes(0) or cpu.l1_bytes, l2_bytes=_cache_bytes(2) or cpu.l2_bytes)


@functools.cache
def _host_features() -> dict[str, bool]:
    return dict(llvm.get_host_cpu_features())


def _cache_bytes(index: int) -> int | None:
    """Linux numbers a core's caches: 0 is L1 data and 2 is L2."""
    try:
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text()
        return int(size.strip().removesuffix("K")) * 1024
    except (OSError, ValueError) as error:
        signals.raise_if_timeout(error)
        return None


def _with_prerequisites(architecture: str, features: Iterable[str]) -> tuple[str, ...]:
    table, wanted = FEATURES[architecture], set(features)
    for name in reversed(table):  # the table lists each feature after its prerequisites
        if name in wanted:
            wanted.update(table[name])
    return tuple(name for name in table if name in wanted)
