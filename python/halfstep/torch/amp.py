"""A drop-in for `torch.amp.GradScaler`, on the C library's scaler."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep import _structs
from halfstep._structs import new_job
from halfstep.torch.engine import read_struct
from halfstep.torch.norms import decide_on, multiply_, scan
from halfstep.torch.optimizer import Optimizer
from halfstep.torch.passes import scaled
from halfstep.torch.scaler import LossScaler, Ticket
from halfstep.torch.scaler_state import from_grad_scaler, to_grad_scaler
from halfstep.torch.scaling import Scaling
from halfstep.torch.sharding import Shards, largest_over_ranks
from halfstep.torch.sources import Origin
from halfstep.torch.unscaled import Unscaled, entered_ticket, gradients_of, scaled_parameters
from halfstep.torch.wrappers import tell_accelerate_of_skip, unwrapped


@dataclass
class _Turn:
    """What has happened to one optimizer since the last `update`."""

    unscaled: Unscaled | None = None
    asked_to_unscale: bool = False
    stepped: bool = False


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, without its faults.

    It unscales float16 gradients, its scale has a floor and a ceiling, and a halfstep optimizer
    sees every skip, so that a hopeless run raises. The last three arguments are `LossScaler`'s.
    It serves other optimizers too, if their weights are not float16.
    """

    def __init__(
        self,
        device: str | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        hysteresis: int = 1,
        min_scale: float | None = None,
        max_scale: float | None = None,
    ) -> None:
        # The scale follows the gradients' device, and fp16 needs it on any, so `device` is unused.
        self._device, self._enabled = device or "cpu", enabled
        self._scaler = LossScaler(
            init_scale,
            growth_factor,
            backoff_factor,
            growth_interval,
            hysteresis=hysteresis,
            min_scale=min_scale,
            max_scale=max_scale,
        )
        self._scaler._advances_itself = False
        self._scale_was_read = False
        self._start()

    def _start(self) -> None:
        self._asked_ranks = False
        self._turns: weakref.WeakKeyDictionary[Any, _Turn] = weakref.WeakKeyDictionary()
        # Unscaled gradients may outlive an update, which accelerate calls after each optimizer.
        self._earlier: weakref.WeakKeyDictionary[Any, Unscaled] = weakref.WeakKeyDictionary()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            for unscaled in self._earlier.values():
                unscaled.forget_freed()
            self._scale_was_read = True
            return scaled(outputs, self._scaler._ticket())
        if not isinstance(outputs, Iterable):
            raise ValueError("outputs must be a Tensor or an iterable of Tensors.")
        results = map(self.scale, outputs)
        return type(outputs)(results) if isinstance(outputs, list | tuple) else results

    def _turn(self, optimizer: Any) -> _Turn:
        if optimizer not in self._turns:
            earlier = self._earlier.get(optimizer)
            holds = earlier is not None and earlier.still_holds(optimizer)
            self._turns[optimizer] = _Turn(earlier if holds else None)
            self._earlier.pop(optimizer, None)
        return self._turns[optimizer]

    def _ticket_of(self, optimizer: Any) -> tuple[Ticket, bool]:
        """And whether it is known. Gradients set by hand are taken as scaled, as by PyTorch."""
        group = optimizer._ledger.process_group if isinstance(optimizer, Optimizer) else None
        if group is not None and not self._asked_ranks:
            # Of a pipeline's stages, only the last one scales a loss.
            self._scale_was_read = largest_over_ranks([self._scale_was_read], group)[0] > 0
            self._asked_ranks = self._scale_was_read
        ticket = entered_ticket(optimizer)
        if ticket is None:
            plain = isinstance(optimizer, Optimizer) and optimizer._ledger.after_plain_pass()
            if (plain or not self._scale_was_read) and gradients_of(optimizer):
                raise RuntimeError(
                    "these gradients were never scaled, so they cannot be unscaled. Call "
                    "scaler.scale(loss).backward() in place of loss.backward()."
                )
            return self._scaler._ticket(), False
        if ticket.scaler is not self._scaler:
            raise RuntimeError(
                "these gradients were scaled by opt.backward or by another scaler. Use "
                "scaler.scale(loss).backward() with this scaler, or else opt.step() alone."
            )
        return ticket, True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divides the gradients by the scale. Float16 ones become float32 until `step`, so that
        nothing flushes to zero; `max_grad_norm` clips without that memory."""
        if not self._enabled:
            return
        turn = self._turn(unwrapped(optimizer))
        if turn.stepped or turn.asked_to_unscale:
            first = "step()" if turn.stepped else "unscale_()"
            raise RuntimeError(
                f"{first} has already been called on this optimizer since the last update()."
            )
        self._unscale_once(unwrapped(optimizer))
        turn.asked_to_unscale = True

    @torch.no_grad()
    def _unscale_once(self, optimizer: Any) -> Unscaled:
        turn = self._turn(optimizer)
        if turn.unscaled is not None:
            return turn.unscaled
        parameters, ours = scaled_parameters(optimizer), isinstance(optimizer, Optimizer)
        narrow = [
            (p, p.grad) for p in parameters if p.grad is not None and p.grad.dtype == torch.float16
        ]
        if narrow and not ours:
            raise ValueError(
                f"{type(optimizer).__name__} has no float32 masters for float16 weights. "
                "Use a halfstep optimizer, such as hs.AdamW."
            )
        ticket, entered = self._ticket_of(optimizer)
        # A halfstep optimizer's own step joins the shards.
        totals = scan(parameters, Shards((), None) if ours else Shards.of(parameters))
        turn.unscaled = Unscaled(ticket, entered, totals)
        for parameter, grad in narrow:
            turn.unscaled.widen(parameter, grad)
        multiply_(gradients_of(optimizer), ticket.scale.double().reciprocal())
        if ours:
            optimizer._ledger.declare((Origin.PLAIN,))
        return turn.unscaled

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("a closure cannot be used with an enabled GradScaler.")
        inner = unwrapped(optimizer)
        turn = self._turn(inner)
        if turn.stepped:
            raise RuntimeError("step() has already been called since the last update().")
        if isinstance(inner, Optimizer):
            return self._step_ours(inner, turn, lambda: optimizer.step(*args, **kwargs))
        decision = decide_on(self._unscale_once(inner).totals, new_job(), self._scaler)
        turn.stepped = True
        outcome = read_struct(_structs.Report, decision).outcome
        if outcome in (_structs.SKIPPED_NONFINITE, _structs.SKIPPED_UNSCALING):
            return None
        return optimizer.step(*args, **kwargs)

    def _step_ours(self, optimizer: Optimizer, turn: _Turn, step: Callable[[], Any]) -> Any:
        unscaled = turn.unscaled
        ticket = unscaled.ticket if unscaled else self._ticket_of(optimizer)[0]
        scaling = Scaling(ticket.scale, scaler=self._scaler, hold=True)
        if unscaled:
            if entered_ticket(optimizer):
                raise RuntimeError(
                    "a scaled backward pass ran after unscale_(). Unscale after the last one."
                )
            # Clipping by value since then would have hidden an overflow.
            scaling.unscaled, scaling.found_overflow = True, ~unscaled.totals[1].isfinite()
        optimizer._handed_over = scaling
        self._scaler._stepped.discard(optimizer)
        try:
            result = step()
        finally:
            optimizer._handed_over = None
            # A refused step leaves the turn open; a collapse is raised after the step.
            turn.stepped = optimizer in self._scaler._stepped
            if turn.stepped and unscaled and unscaled.narrow:
                optimizer._ledger.declare((ticket,), unscaled.restore())
                optimizer._ledger.note_step()
        tell_accelerate_of_skip(optimizer)
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled:
            return
        if new_scale is not None:
            self._set(scale=float(new_scale), pending=0)
            self._scaler._begin_iteration()
        for optimizer, turn in self._turns.items():
            if turn.unscaled is None:
                continue
            turn.unscaled.mark(optimizer)
            self._earlier[optimizer] = turn.unscaled
            if new_scale is None and not turn.stepped:
                decide_on(turn.unscaled.totals, new_job(), self._scaler)
        if new_scale is None:
            self._scaler._advance()
        self._turns.clear()

    def _set(self, **values: float) -> None:
        ticket = self._scaler._current
        self._scaler.load_state_dict(self._scaler.state_dict() | values)
        self._scaler._current = None if "scale" in values else ticket

    def get_scale(self) -> float:
        self._scale_was_read = True
        return self._scaler.get_scale() if self._enabled else 1.0

    @property
    def _scale(self) -> Tensor | None:  # type: ignore[override]
        """Private in PyTorch's scaler, but widely read."""
        return self._get_scale_async() if self._enabled else None

    def _get_scale_async(self) -> Tensor:
        self._scale_was_read = True
        return self._scaler._ticket().scale

    def _get_growth_tracker(self) -> int:
        return int(self._scaler.state_dict()["clean_steps"]) if self._enabled else 0

    def get_growth_factor(self) -> float:
        return float(self._scaler.state_dict()["growth_factor"])

    def set_growth_factor(self, new_factor: float) -> None:
        self._set(growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        return float(self._scaler.state_dict()["backoff_factor"])

    def set_backoff_factor(self, new_factor: float) -> None:
        self._set(backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        return int(self._scaler.state_dict()["growth_interval"])

    def set_growth_interval(self, new_interval: int) -> None:
        self._set(growth_interval=new_interval)

    def state_dict(self) -> dict[str, Any]:
        """Has PyTorch's keys among its own, so either scaler loads the other's."""
        return to_grad_scaler(self._scaler.state_dict()) if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._enabled:
            self._scaler.load_state_dict(from_grad_scaler(state_dict, self._scaler.state_dict()))

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_turns", "_earlier")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()
        self._scaler._advances_itself = False
