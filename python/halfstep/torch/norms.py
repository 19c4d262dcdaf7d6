"""Scanning, judging and multiplying gradients outside an optimizer's step."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep import _native, _structs
from halfstep._structs import new_job
from halfstep.torch.dtensors import settled
from halfstep.torch.engine import Engine, has_kernels, shared_engine
from halfstep.torch.scaler import LossScaler
from halfstep.torch.sharding import Shards
from halfstep.torch.tensors import CPU, SOURCE, TYPES, dense, local


def values_of(grad: Tensor) -> Tensor:
    return grad.coalesce().values() if grad.is_sparse else local(grad)


def _scan_device(engine: Engine, grads: list[Tensor], replicas: list[bool]) -> Tensor:
    table = (_structs.Tensor * len(grads))()
    for i, replica in enumerate(replicas):
        if replica:
            table[i].flags = _structs.TENSOR_REPLICA
    for i in _native.gather_grads(SOURCE, engine.cuda_index, ctypes.addressof(table), grads):
        raise TypeError(f"gradient {i} keeps its elements where halfstep cannot read them.")
    group = _structs.Group(tensors=ctypes.addressof(table), tensor_count=len(grads))
    job = new_job()
    job.groups, job.group_count = ctypes.addressof(group), 1
    engine.run(_structs.SCAN, job, "totals")
    return engine.view("totals", torch.float64).clone()


def scan_own(parameters: Sequence[Tensor], shards: Shards) -> Tensor:
    by_device: dict[torch.device, tuple[list[Tensor], list[bool]]] = {}
    for parameter in parameters:
        if parameter.grad is None:
            continue
        values = values_of(settled(parameter.grad, parameter))
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        device = values.device if has_kernels(values.device) else CPU
        grads, replicas = by_device.setdefault(device, ([], []))
        grads.append(dense(values.to(device, None if values.dtype in TYPES else torch.float32)))
        replicas.append(shards.is_replica(parameter))
    parts = [_scan_device(shared_engine(device), *lists) for device, lists in by_device.items()]
    totals = parts[0] if parts else torch.zeros(4, dtype=torch.float64, device=CPU)
    for part in parts[1:]:
        totals += part.to(totals.device)
    return totals


def scan(parameters: Sequence[Tensor], shards: Shards) -> Tensor:
    """The totals of these parameters' gradients over all shards, on the first one's device."""
    totals = scan_own(parameters, shards)
    if shards.groups:
        shards.add_up(totals)
    return totals


def decide_on(totals: Tensor, job: _structs.Job, scaler: LossScaler | None = None) -> Tensor:
    """The library's report on these totals, as doubles. A scaler only takes note of the outcome."""
    engine = shared_engine(totals.device)
    engine.view("totals", torch.float64).copy_(totals)
    job.progress, job.flags = engine.address("progress"), _structs.HOLD_SCALER
    job.scaler = None if scaler is None else scaler._address(totals.device)
    engine.run(_structs.DECIDE, job, "totals", "report")
    return engine.view("report", torch.float64).clone()


def multiply_(grads: Sequence[Tensor], factor: Tensor) -> None:
    """In fp32 arithmetic, since a small factor does not fit fp16."""
    if factor.is_cpu and float(factor) == 1:
        return
    wide = []
    for grad in grads:
        target = grad if grad.is_sparse else local(grad)
        if factor.is_cpu or grad.is_sparse:
            target.mul_(float(factor))
        elif target.dtype == torch.float32 and target.device == factor.device:
            wide.append(target)
        else:
            # PyTorch would round a 0-d factor on a GPU to the gradient's type first.
            torch.atleast_1d(target).mul_(factor.to(target.device, torch.float32).reshape(1))
    if wide:  # in a few launches, and not one for each
        torch._foreach_mul_(wide, factor.float().reshape(()))
