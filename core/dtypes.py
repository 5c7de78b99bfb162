"""Element types. They are NumPy's own and those of `ml_dtypes`, in the machine's byte order."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from .errors import DTypeError

type DType = np.dtype[Any]
type Array = NDArray[Any]

FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, BFLOAT16, INT4 = np.dtype("uint8"), np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.int4)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
HALVES, BYTES = (FLOAT16, BFLOAT16), (INT8, UINT8)
SHORT_FLOATS = (*HALVES, FLOAT8)  # their arithmetic is done in float32

# Products are summed in these types.
COMPUTED = tuple(map(np.dtype, ("float32", "float64", "complex64", "complex128", "int32", "int64")))
# Kernels read and write these too, converting as they go.
STORED = (
    *COMPUTED,
    *SHORT_FLOATS,
    *BYTES,
    INT4,
    *map(np.dtype, ("bool", "int16", "uint16", "uint32", "uint64")),
)

# NumPy has several equal spellings of one type, such as long and long long.
_CANONICAL = {dtype: dtype for dtype in STORED}
# For the types that NumPy does not know, the one of its own whose rules they follow.
_STAND_INS = {BFLOAT16: FLOAT16, FLOAT8: FLOAT16, INT4: INT8}
_WIDENED = {**dict.fromkeys(SHORT_FLOATS, FLOAT32), INT4: INT8}


def listed(dtypes: tuple[DType, ...]) -> str:
    return ", ".join(dtype.name for dtype in dtypes)


def as_dtype(description: DTypeLike, what: str) -> DType:
    """The supported dtype that `description` names; `what` says whose it is in an error."""
    try:
        dtype = np.dtype(description)
    except TypeError, ValueError, SyntaxError:
        dtype = None
    if dtype is None or description is None:
        raise DTypeError(f"{what}: {description!r} is not a dtype. Use one of {listed(STORED)}")
    canonical = _CANONICAL.get(dtype if dtype.isnative else dtype.newbyteorder())
    if canonical is None:
        raise DTypeError(f"{what}: dtype {dtype} is not supported. Use one of {listed(STORED)}")
    return canonical


def parts(dtype: DType) -> int:
    """How many real numbers make one element."""
    return 2 if dtype.kind == "c" else 1


def widened(dtype: DType) -> DType:
    """The type that arithmetic on this one is done in. Its `kind` is always one of NumPy's letters."""
    return _WIDENED.get(dtype, dtype)


def promoted(*operands: DType | complex) -> DType:
    """NumPy's result type for dtypes and Python numbers. The two 16-bit floats together give float32."""
    dtypes = {operand for operand in operands if isinstance(operand, np.dtype)}
    result = np.result_type(*(_STAND_INS.get(x, x) if isinstance(x, np.dtype) else x for x in operands))
    if result == FLOAT16 and BFLOAT16 in dtypes:
        return FLOAT32 if FLOAT16 in dtypes else BFLOAT16
    return FLOAT8 if result == FLOAT16 and FLOAT8 in dtypes and not dtypes & {FLOAT16, *BYTES} else result


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(info.min), int(info.max)
