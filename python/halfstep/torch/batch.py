"""One step's tensors, described to the C library device by device.

The extension takes whatever can be stepped in place. Only the rest is looked at here: state that
is missing or in another format, unusual layouts, DTensors and other devices.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import _native, _structs
from halfstep.torch.engine import has_kernels, is_capturing
from halfstep.torch.groups import Settings
from halfstep.torch.offload import Offload
from halfstep.torch.roster import Roster
from halfstep.torch.state import (
    MASTER_KEYS,
    Formats,
    State,
    conformed,
    moment_key,
    scales_key,
    wanted_master,
)
from halfstep.torch.tensors import (
    CPU,
    SOURCE,
    arranged,
    check_usable,
    dense,
    local,
    refuse_shared_elements,
)


@functools.cache
def _keys(names: tuple[str, ...]) -> tuple[Any, ...]:
    moments = tuple(tuple(moment_key(n, m) for n in names) for m in _structs.MOMENT_FORMATS)
    return "step", tuple(MASTER_KEYS.values()), moments, tuple(map(scales_key, names))


def state_device(weight: Tensor, offload: bool, label: str) -> torch.device:
    if not offload and not has_kernels(weight.device):
        raise RuntimeError(
            f"{label}: halfstep has no kernels for {weight.device}. "
            "Pass offload=True to keep the state on the host and step there."
        )
    return CPU if offload else weight.device


class Batch:
    """Changes nothing of the optimizer's: new state waits in `new_states`."""

    def __init__(
        self,
        roster: Roster,
        settings: Sequence[Settings],
        grads: list[Tensor | None],
        states: dict[Tensor, State],
        home: torch.device,
        offload: Offload | None,
    ) -> None:
        self._roster, self._settings, self._offload = roster, settings, offload
        self._weights: list[Tensor] = roster.local_weights()
        self._states = _native.look_up(states, roster.parameters)
        self._grads = {home: grads}
        self._alive: list[Any] = []
        self.new_states: dict[Tensor, State] = {}
        self.write_backs: list[tuple[Tensor, Tensor]] = []

        left_out = (
            self._gather(home)
            if offload is None
            else [i for i, g in enumerate(grads) if g is not None]
        )
        if left_out or offload is not None:
            self._weights = list(self._weights)
            self._grads = {home: list(grads)}
            for index in left_out:
                self._unwrap(index, home)
            self._refuse_hidden_overlaps(grads)
            for device in self._grads:
                self._conform(device)

    @property
    def devices(self) -> list[torch.device]:
        """The home device first."""
        return list(self._grads)

    def _gather(self, device: torch.device) -> list[int]:
        left_out = []
        fixed = (SOURCE, device.index if device.type == "cuda" else -1, self._roster.table(device))
        lists = (self._weights, self._grads[device], self._states)
        for (begin, end), s in zip(self._roster.spans, self._settings, strict=True):
            master = _structs.MASTER_FORMATS[s.master]
            left_out += _native.gather(*fixed, *lists, begin, end, master, _keys(s.moment_names))
        return left_out

    def _unwrap(self, index: int, home: torch.device) -> None:
        """Finds the parameter a dense, plain weight and gradient on the device that steps it."""
        parameter, grad, label = (
            self._roster.parameters[index],
            self._grads[home][index],
            self._roster.labels[index],
        )
        assert grad is not None
        check_usable(parameter, label, "parameter")
        check_usable(grad, label, "gradient")
        weight, grad = local(parameter), local(grad)
        if grad.shape != weight.shape:
            raise ValueError(
                f"{label}: the gradient has shape {tuple(grad.shape)}, "
                f"and the parameter {tuple(weight.shape)}."
            )
        device = state_device(weight, self._offload is not None, label)
        if (device != home or device != weight.device) and is_capturing(weight.device):
            raise RuntimeError(
                f"{label}: a CUDA graph cannot capture offload=True, or several devices."
            )
        if self._offload is not None:
            working, grad = self._offload.stage(index, weight, grad)
        else:
            working, grad = dense(weight), arranged(grad, weight, grad.dtype, device)
            if working is not weight:
                self.write_backs.append((weight, working))
        self._grads[home][index] = None
        if device not in self._grads:
            self._grads[device] = [None] * len(self._weights)
        self._weights[index], self._grads[device][index] = working, grad

    def _refuse_hidden_overlaps(self, grads: list[Tensor | None]) -> None:
        if not self.write_backs and self._offload is None:
            return
        roster = self._roster
        weights = [
            (roster.labels[i], local(roster.parameters[i]))
            for i, g in enumerate(grads)
            if g is not None
        ]
        places = [(w.data_ptr(), w.shape, w.stride(), w.dtype) for _, w in weights]
        if places != roster.checked_places:
            refuse_shared_elements(weights)
            roster.checked_places = places

    def _conform(self, device: torch.device) -> None:
        roster, unready = self._roster, self._gather(device)
        if unready and is_capturing(device):
            raise RuntimeError(
                f"{roster.labels[unready[0]]}: its state would be created inside the CUDA graph, "
                "and reset by every replay. Run one step before capturing."
            )
        for index in unready:
            s, weight, label = (
                self._settings[roster.group_of[index]],
                self._weights[index],
                roster.labels[index],
            )
            master = wanted_master(s.master, weight, label)
            formats = Formats(label, master, roster.moments(index), s.moment_names, device)
            old = self._states[index] or {}
            # An offloaded weight has not arrived yet, and converting a master reads it.
            source = local(roster.parameters[index])
            self._states[index] = self.new_states[roster.parameters[index]] = conformed(
                source, old, formats
            )
        for index in self._gather(device) if unready else ():
            raise TypeError(
                f"{roster.labels[index]}: this {type(roster.parameters[index]).__name__} keeps its "
                "elements where halfstep cannot write them. Leave it to another optimizer."
            )

    def describe(
        self, job: _structs.Job, device: torch.device, begin: int = 0, end: int | None = None
    ) -> None:
        """Points the job at the device's tensors, or at a range of them."""
        table, size = self._roster.table(device), ctypes.sizeof(_structs.Tensor)
        groups = (_structs.Group * len(self._settings))(*(s.group for s in self._settings))
        for group, s, (first, last) in zip(groups, self._settings, self._roster.spans, strict=True):
            first, last = max(first, begin), last if end is None else min(last, end)
            group.tensors, group.tensor_count = table + first * size, max(last - first, 0)
            if s.device_lr is not None:
                self._alive.append(s.device_lr.to(device, torch.float32))
                group.device_lr = self._alive[-1].data_ptr()
        self._alive.append(groups)
        job.groups, job.group_count = ctypes.addressof(groups), len(groups)
