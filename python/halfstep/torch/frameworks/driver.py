"""What the frameworks share: one loss scale for their optimizers, and clipping inside the step."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halfstep.torch.amp import GradScaler
from halfstep.torch.optimizer import Optimizer
from halfstep.torch.scaler import LossScaler
from halfstep.torch.wrappers import unwrapped


def overrides(hooked: Iterable[object], hook: str, packages: tuple[str, ...]) -> bool:
    """Whether any of these has this method from outside the framework's own packages."""
    modules = (getattr(getattr(each, hook, None), "__module__", None) for each in hooked)
    return any(module and module.partition(".")[0] not in packages for module in modules)


def _chosen_scaler(optimizers: list[Optimizer]) -> LossScaler | None:
    """The LossScaler that the user passed, if any."""
    chosen = {id(o.scaler): o.scaler for o in optimizers if o._scale_bf16 and o.scaler is not None}
    if len(chosen) > 1:
        raise ValueError(
            "the optimizers have different loss scalers, and the framework scales every loss "
            "alike. Give them all one hs.LossScaler, or leave scaler out."
        )
    return next(iter(chosen.values()), None)


class Driver:
    """Runs a framework's halfstep optimizers.

    `scaler` is a GradScaler, as the frameworks expect, around the LossScaler that the optimizers
    hold. So their checkpoints, a Doctor and a Recovery all see the scale in use.
    """

    def __init__(self) -> None:
        self.scaler: GradScaler | None = None
        self._members: list[weakref.ref[Optimizer]] = []
        self._limits: dict[int, float] = {}  # of the norm, for each optimizer's next step
        self._promised_norms: dict[int, Tensor] = {}
        self._names: dict[int, str] = {}
        self._named: dict[int, weakref.ref[object]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Driver, (), (self.scaler, self.optimizers)

    def __setstate__(self, state: tuple[GradScaler | None, list[Optimizer]]) -> None:
        self.scaler, self._members = state[0], [weakref.ref(each) for each in state[1]]

    @property
    def optimizers(self) -> list[Optimizer]:
        return [o for o in (member() for member in self._members) if o is not None]

    def enlist(self, optimizers: Iterable[Any], asked_for_fp16: bool, theirs: Any) -> None:
        """Takes all that the framework now has, and the settings of its GradScaler, `theirs`."""
        everyone = list(dict.fromkeys(map(unwrapped, optimizers)))
        for optimizer in everyone:
            if not isinstance(optimizer, Optimizer):
                raise TypeError(
                    f"hs.adapt needs halfstep optimizers, and got {type(optimizer).__module__}."
                    f"{type(optimizer).__name__}. Use hs.AdamW or another of them."
                )
            if optimizer._zero is not None:
                raise TypeError(
                    "hs.adapt cannot step a ZeroRedundancyOptimizer. Pass the halfstep "
                    "optimizer itself, or use a loop of your own."
                )
        chosen, scalable = _chosen_scaler(everyone), [o for o in everyone if o.scaler is not None]
        self._members = [weakref.ref(optimizer) for optimizer in everyone]
        # Unlike an optimizer alone, a framework knows whether fp32 weights run under fp16.
        wanted = asked_for_fp16 or any(
            p.dtype == torch.float16 and p.requires_grad for o in scalable for p in o._parameters()
        )
        if theirs is not None:
            wanted = theirs.is_enabled()
        if chosen is None and not (wanted and scalable):
            return
        if self.scaler is None:
            self.scaler = theirs if isinstance(theirs, GradScaler) else GradScaler()
            # An optimizer that has run, or been resumed, knows the scale best.
            used = [o for o in scalable if o._stepper.progress.applied]
            chosen = chosen or (used[0].scaler if used else None)
            if chosen is None and theirs is not None:
                self.scaler.load_state_dict(theirs.state_dict())
        shared = self.scaler._scaler = chosen or self.scaler._scaler
        # Outside the framework, opt.backward and opt.step must go on working.
        shared._advances_itself = True
        for optimizer in scalable:
            optimizer.scaler = shared
            shared._members.add(optimizer)

    def learn_names(self, model: torch.nn.Module) -> None:
        self._names |= {id(parameter): name for name, parameter in model.named_parameters()}
        self._named.clear()

    def _name_in_reports(self, optimizer: Optimizer) -> None:
        # Not by the groups' "param_names": PyTorch would then refuse a later group without names.
        roster, known = optimizer._roster(), self._named.get(id(optimizer))
        if known is None or known() is not roster:
            self._named[id(optimizer)] = weakref.ref(roster)
            for i, parameter in enumerate(roster.parameters):
                if roster.names[i] == roster.labels[i]:
                    roster.names[i] = self._names.get(id(parameter), roster.names[i])

    def before_backward(self, loss: Tensor) -> None:
        if self.scaler is not None and self.scaler._scaler._stepped:
            self.scaler.update()
        for optimizer in self.optimizers:
            for observer in optimizer._observers:
                observer._on_backward(loss.detach().float())

    def unscale(self, optimizer: Optimizer) -> None:
        """For code that looks at the gradients. It may be called again."""
        if self.scaler is not None:
            self.scaler._unscale_once(optimizer)

    def clip_in_step(self, optimizer: Optimizer, max_norm: float) -> None:
        self._limits[id(optimizer)] = min(max_norm, self._limits.get(id(optimizer), math.inf))

    def cancel_clipping(self, optimizer: Optimizer) -> None:
        self._limits.pop(id(optimizer), None)

    def norm_of_next_step(self, optimizer: Optimizer) -> Tensor:
        """A tensor that holds NaN until that step fills it."""
        norm = torch.full((), math.nan, dtype=torch.float64, device="cpu")
        return self._promised_norms.setdefault(id(optimizer), norm)

    def step(self, optimizer: Optimizer, **kwargs: Any) -> None:
        self._name_in_reports(optimizer)
        own, scaler = optimizer.max_grad_norm, self.scaler
        limit = min(self._limits.pop(id(optimizer), math.inf), own or math.inf)
        optimizer.max_grad_norm = limit if limit < math.inf else None
        try:
            if scaler is None:
                optimizer.step(**kwargs)
            else:
                if optimizer in scaler._scaler._stepped:
                    scaler.update()
                scaler.step(optimizer, **kwargs)
            if id(optimizer) in self._promised_norms:
                self._promised_norms.pop(id(optimizer)).fill_(optimizer.report.grad_norm)
        finally:
            optimizer.max_grad_norm = own
            # Otherwise the next backward pass ends the iteration.
            if scaler is not None and all(o in scaler._scaler._stepped for o in self.optimizers):
                scaler.update()
