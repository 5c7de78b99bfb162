"""What each provider is, and its colour."""

import itertools
from collections.abc import Iterable

from .. import table
from ..implementation import provider_of
from .markup import Markup, tag

# Each has one hue in every report, and those that can share a target are far apart.
_BUILT_IN = {
    "llvm": (255, "generated for the CPU"),
    "mkl": (60, "Intel MKL"),
    "cblas": (330, "a CBLAS library"),
    "nvptx": (145, "generated for the GPU"),
    "cublas": (45, "NVIDIA cuBLAS"),
    "cudnn": (300, "NVIDIA cuDNN"),
}
_SPARE_HUES = (190, 15, 105, 225)
HUES = (*(hue for hue, _ in _BUILT_IN.values()), *_SPARE_HUES)


def description(provider: str) -> str:
    other = "an outside library" if provider in table.LIBRARIES else "registered by you"
    return _BUILT_IN[provider][1] if provider in _BUILT_IN else other


class Palette:
    def __init__(self, implementations: Iterable[str]) -> None:
        self._hues = {provider: hue for provider, (hue, _) in _BUILT_IN.items()}
        registered = sorted({provider_of(name) for name in implementations} - self._hues.keys())
        self._hues.update(zip(registered, itertools.cycle(_SPARE_HUES)))

    def css_class(self, provider: str) -> str:
        return f"hue{self._hues[provider]}"

    def badge(self, provider: str) -> Markup:
        return tag("span", provider, class_=f"badge {self.css_class(provider)}")
