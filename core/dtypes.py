"""Element types. They are NumPy's own, in the machine's byte order."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

# Kernels compute in these types.
COMPUTED = tuple(map(np.dtype, ("float32", "float64", "complex64", "complex128", "int32", "int64")))
# They read these too, converting as they load.
STORED = (*COMPUTED, *map(np.dtype, ("bool", "int8", "int16", "uint8", "uint16", "uint32", "uint64")))
# NumPy has several equal spellings of one type, such as long and long long.
_CANONICAL = {dtype: dtype for dtype in STORED}


def listed(dtypes: tuple[DType, ...]) -> str:
    return ", ".join(dtype.name for dtype in dtypes)


def as_dtype(description: DTypeLike, what: str) -> DType:
    """The supported dtype that `description` names; `what` says whose it is in an error."""
    try:
        dtype = np.dtype(description)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or description is None:
        raise DTypeError(f"{what}: {description!r} is not a dtype. Use one of {listed(COMPUTED)}")
    canonical = _CANONICAL.get(dtype if dtype.isnative else dtype.newbyteorder())
    if canonical is None:
        raise DTypeError(f"{what}: dtype {dtype} is not supported. Use one of {listed(COMPUTED)}")
    return canonical


def parts(dtype: DType) -> int:
    """How many real numbers make one element."""
    return 2 if dtype.kind == "c" else 1
