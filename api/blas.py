"""The batched BLAS routines."""

from stratagemm.frontends.blas import *  # noqa: F403
from stratagemm.frontends.blas import __all__ as __all__
