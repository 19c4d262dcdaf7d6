"""accelerate: its backward, clipping and step, through a Driver."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from torch import Tensor

from halfstep.torch.clipping import clip_grad_norm_
from halfstep.torch.frameworks.driver import Driver
from halfstep.torch.optimizer import Optimizer
from halfstep.torch.wrappers import unwrapped


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """What `prepare` returns. `report`, `master` and the rest are the inner optimizer's."""

    _driver: Driver

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        if closure is not None:
            with torch.enable_grad():
                closure()
        self._driver.step(self.optimizer)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(set_to_none)
        if self.gradient_state.sync_gradients:
            self._driver.cancel_clipping(self.optimizer)

    @property
    def step_was_skipped(self) -> bool:
        report = getattr(self.optimizer, "report", None)
        return report is not None and bool(report.skipped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)


class Methods:
    """Stand-ins for one Accelerator's methods of the same names."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator, self.driver = accelerator, Driver()

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        accelerator, driver = self.accelerator, self.driver
        everyone = [*accelerator._optimizers, optimizer]
        driver.enlist(everyone, accelerator.mixed_precision == "fp16", self._their_scaler())
        for model in accelerator._models:
            driver.learn_names(accelerator.unwrap_model(model))
        accelerator.scaler = driver.scaler
        prepared = type(accelerator).prepare_optimizer(accelerator, optimizer, *args, **kwargs)
        prepared.__class__, prepared._driver = PreparedOptimizer, driver
        return prepared

    def _their_scaler(self) -> Any:
        """On a CPU accelerate makes none, and drops the GradScalerKwargs that it was given."""
        accelerator = self.accelerator
        if accelerator.scaler is None and accelerator.scaler_handler is not None:
            needed = accelerator.mixed_precision == "fp16"
            settings = accelerator.scaler_handler.to_kwargs()
            return torch.amp.GradScaler("cpu", **settings) if needed else None
        return accelerator.scaler

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.driver.before_backward(loss)
        type(self.accelerator).backward(self.accelerator, loss, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        chosen = self.driver.optimizers if optimizer is None else optimizer
        for each in chosen if isinstance(chosen, list | tuple) else [chosen]:
            self.driver.unscale(unwrapped(each))

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """Returns the norm at once. One whole optimizer's gradients are clipped in its step."""
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if self.accelerator.sync_gradients and norm_type == 2 and max_norm > 0:
            owner = self.sole_owner(listed)
            if owner is not None:
                self.driver.clip_in_step(owner, float(max_norm))
                max_norm = math.inf
        norm: Tensor = clip_grad_norm_(listed, max_norm, norm_type)
        return norm

    def sole_owner(self, parameters: Iterable[Tensor]) -> Optimizer | None:
        """The one optimizer that has exactly these parameters' gradients, or None."""
        given = _with_gradients(parameters)
        owners = [o for o in self.driver.optimizers if _with_gradients(o._parameters()) == given]
        return owners[0] if len(owners) == 1 else None


def _with_gradients(parameters: Iterable[Tensor]) -> set[int]:
    return {id(p) for p in parameters if p.grad is not None}


def adapt_accelerator(accelerator: Any) -> Methods:
    present = getattr(accelerator.backward, "__self__", None)
    if isinstance(present, Methods):
        return present
    kind = accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA") or (kind == "FSDP" and not accelerator.is_fsdp2):
        raise ValueError(
            f"{kind} scales and clips by itself, so hs.adapt cannot be used with it. "
            "Use DDP or FSDP2."
        )
    if accelerator._optimizers:
        raise RuntimeError(
            "an optimizer has been prepared already. Call hs.adapt before accelerator.prepare, "
            "or before a Trainer's first train()."
        )
    methods = Methods(accelerator)
    for name in ("prepare_optimizer", "backward", "unscale_gradients", "clip_grad_norm_"):
        setattr(accelerator, name, getattr(methods, name))
    return methods
