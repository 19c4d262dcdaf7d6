"""A DTensor as this rank sees it. Plain tensors pass through these functions."""

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.torch.tensors import local

_WATCHED_BYTES = 256


def is_dtensor(t: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(t, module.DTensor)


def settled(grad: Any, parameter: Any) -> Any:
    """The gradient placed as its parameter is. Tensor parallelism can leave it a partial sum."""
    if is_dtensor(grad) and is_dtensor(parameter) and grad.placements != parameter.placements:
        return grad.redistribute(placements=parameter.placements)
    return grad


def local_version(grad: Any) -> int:
    """Counts the writes to a DTensor's own part, into which FSDP accumulates.

    On the CPU, foreach operations such as PyTorch's clipping write it uncounted. A change in its
    first bytes gives them away.
    """
    part = getattr(grad, "_local_tensor", None)
    if part is None:
        return 0
    if type(part) is Tensor and part.is_cpu and part.is_contiguous() and part.numel() > 0:
        seen = part._version, ctypes.string_at(part.data_ptr(), min(part.nbytes, _WATCHED_BYTES))
        last = getattr(grad, "_halfstep_seen", seen)
        if seen[0] == last[0] and seen[1] != last[1]:
            torch.autograd.graph.increment_version(part)
        grad._halfstep_seen = part._version, seen[1]
    return int(part._version)


def first_index(t: Any) -> int:
    """Where this rank's first element lies in the whole tensor."""
    if not is_dtensor(t) or local(t).numel() == 0:
        return 0
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, offset = compute_local_shape_and_global_offset(t.shape, t.device_mesh, t.placements)
    return sum(start * math.prod(t.shape[d + 1 :]) for d, start in enumerate(offset))


def has_whole_rows(t: Any) -> bool:
    """Whether only dimension 0 is divided among ranks, if any is."""
    return not is_dtensor(t) or all(getattr(p, "dim", 0) == 0 for p in t.placements)


def like_parameter(part: Tensor, parameter: Any, shape: Sequence[int] | None = None) -> Tensor:
    """This rank's part of some state as a whole that is placed as the parameter is."""
    if not is_dtensor(parameter):
        return part
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import TensorMeta

    whole = torch.empty(tuple(parameter.shape if shape is None else shape), device="meta")
    meta = TensorMeta(whole.shape, whole.stride(), part.dtype)
    # DTensor.from_local would copy offloaded state to the mesh's GPU.
    return DTensor(part, parameter._spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)
