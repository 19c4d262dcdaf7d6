"""A drop-in for PyTorch's `clip_grad_norm_` that knows the loss scale and the shards."""

import math
import warnings
from collections.abc import Iterable, Sequence
from types import GeneratorType

import torch
from torch import Tensor

from halfstep import _structs
from halfstep._structs import new_job
from halfstep.torch.agreement import check_agreement, common_scale
from halfstep.torch.arguments import tensors_in
from halfstep.torch.dtensors import settled
from halfstep.torch.engine import shared_engine
from halfstep.torch.ledger import Ledger, keeping_scale, ledgers_of
from halfstep.torch.norms import decide_on, multiply_, scan_own, values_of
from halfstep.torch.sharding import Shards
from halfstep.torch.sources import common_ticket
from halfstep.torch.tensors import CPU


def _norm_of(parts: Sequence[Tensor], order: float) -> float | None:
    norms = [torch.linalg.vector_norm(t.cpu().double(), order) for t in parts if t.numel()]
    return float(torch.linalg.vector_norm(torch.stack(norms), order)) if norms else None


def _other_norm(parameters: Sequence[Tensor], order: float, shards: Shards) -> float:
    """A norm other than the Euclidean one, over all shards."""
    grads = [(p, values_of(settled(p.grad, p))) for p in parameters if p.grad is not None]
    norm = _norm_of([grad for p, grad in grads if not shards.is_replica(p)], order)
    if shards.groups:
        norms = torch.tensor(shards.gather_norms(norm), dtype=torch.float64, device=CPU)
        norm = _norm_of([norms], order)
    return norm or 0.0


def _unscaling_job(
    parameters: list[Tensor], owners: list[Ledger | None], device: torch.device
) -> _structs.Job:
    """A job that knows the loss scale and deferred factor which the gradients still carry."""
    held = [
        (p, owner)
        for p, owner in zip(parameters, owners, strict=True)
        if owner and p.grad is not None
    ]
    ticket = common_ticket(
        (owner.sources(p, p.grad), f"gradient {i}")
        for i, (p, owner) in enumerate(held)
        if p.grad is not None
    )
    job, engine = new_job(), shared_engine(device)
    if ticket is not None:
        job.loss_scale = engine.put("grad_scale", ticket.scale)
    factors = {(owner.factor, id(owner.device_factor)): owner for _, owner in held}
    if len(factors) > 1:
        raise RuntimeError(
            "these gradients have different multiply_grads factors. Clip each optimizer's apart."
        )
    for owner in factors.values():
        job.grad_factor = owner.factor
        if owner.device_factor is not None:
            job.device_grad_factor = engine.put("grad_factor", owner.device_factor)
    return job


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with a norm that neither overflows nor drifts.

    Gradients that still carry a halfstep loss scale are clipped by their unscaled norm. If any
    is NaN or infinite they are all left alone, for the step to skip and name. Returns the norm
    in float32. An optimizer's `max_grad_norm` does the same without two extra passes.
    """
    params = (
        [parameters] if isinstance(parameters, Tensor) else tensors_in(parameters, "parameters")
    )
    params = list(dict.fromkeys(params))
    if not params and isinstance(parameters, GeneratorType):
        warnings.warn("parameters is an empty generator, so nothing is clipped.", stacklevel=2)
    if not float(max_norm) >= 0:
        raise ValueError(f"max_norm is {max_norm}. It must be 0 or more.")
    owners = ledgers_of(params)
    named = next((owner.process_group for owner in owners if owner and owner.process_group), None)
    shards = Shards.of(params, named)
    other_norm = None if float(norm_type) == 2 else _other_norm(params, float(norm_type), shards)
    totals = scan_own(params if other_norm is None else (), shards)

    try:
        job = _unscaling_job(params, owners, totals.device)
    except Exception:
        shards.refuse()
        raise
    if shards.groups:
        # A pipeline stage, or a rank without gradients, learns the scale from the others.
        engine = shared_engine(totals.device)
        own = engine.view("grad_scale", torch.float32) if job.loss_scale else None
        answer = shards.add_up(totals, own)
        if answer.is_cpu:
            check_agreement(answer)
        job.loss_scale = engine.put("grad_scale", common_scale(answer))
    if other_norm is not None:
        totals[0] = other_norm * other_norm
    job.max_grad_norm = float(max_norm) or math.ulp(0.0)  # the library takes 0 for no clipping
    report = decide_on(totals, job)
    norm = report[_structs.Report.grad_norm.offset // 8]
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the norm of order {norm_type} of the gradients is non-finite, so they cannot be "
            "clipped. Pass error_if_nonfinite=False to leave them for the step to skip."
        )
    grads = [p.grad for p in params if p.grad is not None]
    with keeping_scale(params):
        multiply_(grads, report[_structs.Report.clip_factor.offset // 8])
    return norm.float()
