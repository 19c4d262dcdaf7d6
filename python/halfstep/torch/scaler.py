"""The loss scaler: the C library's, with a record of who has used it in this iteration."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halfstep import _native, _structs
from halfstep.torch.engine import is_capturing, read_struct, shared_engine
from halfstep.torch.scaler_state import parse_scaler, scaler_dict, scaler_memory


@dataclass(eq=False)
class Ticket:
    """The scale that a backward pass used, which stays known after the scaler has moved on."""

    scaler: "LossScaler"
    scale: Tensor
    replayed: bool = False  # made inside a CUDA graph, so each replay refreshes it


class LossScaler:
    """A loss scale that backs off on overflow and grows when there is none.

    Optimizers may share one. It then advances once an iteration, when all of them have stepped.

    Args:
        init_scale: the first scale, unless `max_scale` is lower.
        growth_factor, growth_interval: it grows by this after so many clean steps in a row.
        backoff_factor: it is multiplied by this on an overflow.
        hysteresis: after a growth, it backs off from this overflow on.
        min_scale, max_scale: the floor and ceiling of the scale times any deferred sample size.
            By default 2**-14 and 2**24, widened to include `init_scale`.
        dynamic: False fixes the scale.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        *,
        hysteresis: int = 1,
        min_scale: float | None = None,
        max_scale: float | None = None,
        dynamic: bool = True,
    ) -> None:
        if not hasattr(init_scale, "__float__"):
            raise TypeError(f"init_scale is {init_scale!r}. It must be a number, such as 65536.")
        init_scale = init_scale if max_scale is None else min(init_scale, max_scale)
        state = _structs.Scaler.from_buffer_copy(_native.dynamic_scaler(init_scale))
        state.growth_factor = growth_factor if dynamic else 1.0
        state.backoff_factor = backoff_factor if dynamic else 1.0
        state.growth_interval, state.hysteresis = int(growth_interval), int(hysteresis)
        state.min_scale = state.min_scale if min_scale is None else min_scale
        state.max_scale = state.max_scale if max_scale is None else max_scale
        self._start(scaler_memory(state))

    def _start(self, memory: Tensor) -> None:
        self._memory = memory
        self._current: Ticket | None = None
        self._members: weakref.WeakSet[object] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[object] = weakref.WeakSet()
        self._awaited_members = 0  # of a loaded run; some join only as they step
        self._advances_itself = True

    def get_scale(self) -> float:
        """The scale of the next backward pass. On a GPU this waits for the device."""
        return float(read_struct(_structs.Scaler, self._memory).scale)

    def state_dict(self) -> dict[str, Any]:
        """An optimizer's own state dict already includes this."""
        return scaler_dict(self._memory)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._memory.copy_(parse_scaler(state_dict))
        self._current = None

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(parse_scaler(state))

    def __repr__(self) -> str:
        return f"LossScaler(scale={self.get_scale():g})"

    def _address(self, device: torch.device) -> int:
        """Of the state, which moves to the device that decides."""
        if self._memory.device != device:
            with torch.inference_mode(False):
                self._memory = self._memory.to(device)
        return self._memory.data_ptr()

    def _ticket(self, user: object = None) -> Ticket:
        """For a backward pass. A user who has stepped already is starting the next iteration."""
        if self._advances_itself and user is not None and user in self._stepped:
            self._advance()
        capturing = is_capturing(self._memory.device)
        if self._current is None or (capturing and not self._current.replayed):
            with torch.inference_mode(False):
                scale = self._memory[:4].view(torch.float32)[0].clone()
            self._current = Ticket(self, scale, capturing)
        return self._current

    def _completes_iteration(self, user: object) -> bool:
        if not self._advances_itself:
            return False
        return user in self._stepped or (
            len(self._members) >= self._awaited_members
            and all(member is user or member in self._stepped for member in self._members)
        )

    def _note_step(self, user: object, advanced: bool) -> None:
        self._stepped.add(user)
        if advanced:
            self._begin_iteration()

    def _advance(self) -> None:
        engine = shared_engine(self._memory.device)
        engine.call(_structs.ADVANCE_SCALER, self._memory.data_ptr(), engine.stream())
        self._begin_iteration()

    def _begin_iteration(self) -> None:
        self._current, self._awaited_members = None, 0
        self._stepped.clear()
