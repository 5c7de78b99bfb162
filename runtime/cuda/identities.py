"""Knows a call's arrays again by address and layout, as DLPack takes longer than a launch."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

from ...core.dlpack import Remote
from .arrays import DeviceArray


def of(things: Sequence[Any]) -> Hashable:
    """None unless they are all on a GPU, and the default stream need wait for nothing to use them."""
    torch, found, torch_gpu = sys.modules.get("torch"), list[Hashable](), None
    for x in things:
        if torch and type(x) in (torch.Tensor, torch.nn.Parameter):
            if not x.is_cuda or x.layout is not torch.strided or x.requires_grad or x.is_neg() or x.is_conj():
                return None
            torch_gpu = x.get_device()
            found.append((torch_gpu, x.data_ptr(), x.dtype, x.shape, x.stride()))
        elif type(x) is DeviceArray:
            found.append((x.gpu, x.address, x.dtype, x.shape))
        elif type(x) is Remote:
            found.append((x.gpu, x.ctypes.data, x.dtype, x.shape, x.strides, x.flags.writeable))
        else:
            return None
    if torch and torch_gpu is not None and torch.cuda.current_stream(torch_gpu).cuda_stream:
        return None
    return tuple(found) or None
