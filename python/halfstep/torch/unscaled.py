"""The state of an optimizer's gradients between `GradScaler.unscale_` and the step."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from halfstep.torch.optimizer import Optimizer
from halfstep.torch.scaler import Ticket
from halfstep.torch.tensors import local


def scaled_parameters(optimizer: Any) -> list[Tensor]:
    """Each once. Under ZeRO they include those that other ranks step."""
    if isinstance(optimizer, Optimizer):
        return list(dict.fromkeys(optimizer._with_gradients()))
    return list(dict.fromkeys(p for group in optimizer.param_groups for p in group["params"]))


def gradients_of(optimizer: Any) -> list[Tensor]:
    return [p.grad for p in scaled_parameters(optimizer) if p.grad is not None]


def entered_ticket(optimizer: Any) -> Ticket | None:
    """The scale that the gradients are known to carry. Only halfstep's optimizers keep track."""
    if not isinstance(optimizer, Optimizer):
        return None
    roster = optimizer._roster()
    grads = [p.grad for p in roster.parameters]
    return optimizer._ledger.ticket(roster.parameters, grads, roster.labels)


@dataclass
class Unscaled:
    """What `unscale_` did to one optimizer's gradients."""

    ticket: Ticket
    entered: bool  # the ledger saw their backward pass, and so will see the next
    totals: Tensor
    narrow: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # parameter, fp16 gradient
    marks: list[tuple["weakref.ref[Tensor]", int]] = field(default_factory=list)

    def widen(self, parameter: Tensor, grad: Tensor) -> None:
        self.narrow.append((parameter, grad.data))
        _replace_grad(parameter, grad.float())

    @torch.no_grad()
    def restore(self) -> list[Tensor]:
        """Makes the widened gradients float16 and scaled again, and returns their parameters."""
        self.forget_freed()
        pairs, self.narrow = self.narrow, []
        for parameter, narrow in pairs:
            assert parameter.grad is not None
            wide, scale = local(parameter.grad), self.ticket.scale
            torch.mul(wide, scale if scale.is_cpu else scale.to(wide.device), out=local(narrow))
            _replace_grad(parameter, narrow)
        return [parameter for parameter, _ in pairs]

    def forget_freed(self) -> None:
        for parameter, narrow in self.narrow:
            if parameter.grad is None and type(narrow) is not Tensor:
                parameter.grad_dtype = narrow.dtype
        self.narrow = [(p, narrow) for p, narrow in self.narrow if p.grad is not None]

    def mark(self, optimizer: Any) -> None:
        self.marks = [(weakref.ref(grad), grad._version) for grad in gradients_of(optimizer)]

    def still_holds(self, optimizer: Any) -> bool:
        """Whether the optimizer has the marked gradients, with no backward pass since."""
        grads = gradients_of(optimizer)
        return (
            len(grads) == len(self.marks)
            and all(
                grad is marked() and (self.entered or grad._version == version)
                for grad, (marked, version) in zip(grads, self.marks, strict=True)
            )
            and entered_ticket(optimizer) is None
        )


def _replace_grad(parameter: Any, values: Tensor) -> None:
    """With values of another type, which assigning to `grad` refuses."""
    if type(values) is Tensor:
        parameter.grad.data = values
    else:
        parameter.grad = None
        parameter.grad_dtype = values.dtype
        parameter.grad = values
