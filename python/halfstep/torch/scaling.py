"""What stands between the stored gradients and the true ones, worked out for one step."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from halfstep.torch.callers import warn_caller
from halfstep.torch.entries import Grads
from halfstep.torch.passes import SCALED_TWICE
from halfstep.torch.roster import Roster
from halfstep.torch.scaler import LossScaler, Ticket
from halfstep.torch.tensors import attributes

if TYPE_CHECKING:
    from halfstep.torch.optimizer import Optimizer


@dataclass
class Scaling:
    loss_scale: Tensor | None = None  # that produced the gradients
    unscaled: bool = False  # they have been divided by it already
    found_overflow: Tensor | float | None = None
    scaler: LossScaler | None = None  # that should learn the outcome
    hold: bool = False
    factor: float = 1.0
    device_factor: Tensor | None = None
    totals: Tensor | None = None  # of a scan that the caller has made, in place of the step's
    # For a rank that cannot tell, in case the others' gradients are scaled.
    standby: "Scaling | None" = None


def _by_ticket(opt: "Optimizer", ticket: Ticket | None) -> Scaling:
    if ticket is None:
        return Scaling()
    scaler = ticket.scaler
    scaler._members.add(opt)
    # The scaler has already answered for an older scale.
    if ticket is not scaler._current and not ticket.replayed:
        return Scaling(ticket.scale)
    return Scaling(ticket.scale, scaler=scaler, hold=not scaler._completes_iteration(opt))


def _cannot_tell(opt: "Optimizer", roster: Roster, grads: Grads) -> bool:
    """A pipeline stage's gradients carry the scale of the last stage's backward pass."""
    if roster.shards.named is not None and opt._zero is None:
        return True
    return bool(roster.shards.groups) and all(g is None for g in grads)


def scaling_of(opt: "Optimizer", roster: Roster, grads: Grads) -> Scaling:
    """Raises unless the gradients carry one known scale, or none."""
    ticket = opt._ledger.ticket(roster.parameters, grads, roster.labels)
    # PyTorch's GradScaler sets this and `found_inf` for the length of the step.
    grad_scale = getattr(opt, "grad_scale", None)
    if grad_scale is None:
        opt._edit_watch.stop()
    else:
        opt._edit_watch.check(roster.parameters, roster.labels)
        opt._edit_watch.start(roster.parameters)
    if opt._handed_over is not None:
        scaling = opt._handed_over
    elif hasattr(opt, "found_inf"):
        if ticket is not None:
            raise RuntimeError(SCALED_TWICE)
        scaling = Scaling(grad_scale, found_overflow=opt.found_inf)
    else:
        scaling = _by_ticket(opt, ticket)
        if ticket is None and _cannot_tell(opt, roster, grads):
            scaling.standby = _by_ticket(opt, opt.scaler._ticket() if opt.scaler else None)
        elif ticket is None:
            warn_if_unscaled(opt, roster, grads)
    if scaling.scaler is not None and opt._replicators:
        _warn_if_joining(opt, scaling.scaler)
    for s in (scaling, scaling.standby):
        if s is not None:
            s.factor, s.device_factor = opt._ledger.factor, opt._ledger.device_factor
    return scaling


def _warn_if_joining(opt: "Optimizer", scaler: LossScaler) -> None:
    configs = (getattr(ddp, "_join_config", None) for ddp in opt._replicators)
    if not any(c and c.enable and not c.throw_on_early_termination for c in configs):
        return
    opt._replicators.clear()  # to look only once
    state = scaler.state_dict()
    if state["growth_factor"] != 1 or state["backoff_factor"] != 1:
        warn_caller(
            "under DDP's join(), a rank that ends early keeps its loss scale while the others "
            "move theirs, so later steps would average gradients of different scales. Pass "
            "throw_on_early_termination=True, or use scaler=hs.LossScaler(dynamic=False) or None."
        )


def warn_if_unscaled(opt: "Optimizer", roster: Roster, grads: Grads) -> None:
    if opt._ledger.may_be_copies():
        warn_caller(
            "these gradients were set by hand after a scaled backward pass, and are taken as "
            "unscaled. If they are copies of its own, call opt.accept_grad_edits() first."
        )
    if opt.scaler is None or opt._warned_unscaled:
        return
    types = attributes(grads, "dtype")
    if torch.float16 in types:
        opt._warned_unscaled = True
        warn_caller(
            f"{roster.labels[types.index(torch.float16)]}: this float16 gradient was never scaled, "
            "so its small values are lost. Call opt.backward(loss) in place of loss.backward(), or "
            "pass scaler=None if that is meant."
        )
