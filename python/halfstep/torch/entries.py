"""Gradients as they were when last seen, with what each was then made of.

A gradient is recognised by a serial number set on it and by its version counter. A reference would
keep it alive, and a weak one would make `torch.utils.swap_tensors` refuse it.
"""

import itertools
from typing import NamedTuple

from torch import Tensor

from halfstep import _native
from halfstep.torch.dtensors import local_version
from halfstep.torch.sources import Sources, merged
from halfstep.torch.tensors import attributes

Grads = list[Tensor | None]

_SERIAL = "_halfstep_serial"
_serials = itertools.count(1)


def _version(grad: Tensor) -> int:
    return grad._version if type(grad) is Tensor else grad._version + local_version(grad)


def _versions(grads: Grads, plain: bool) -> list[int | None]:
    if plain:
        return attributes(grads, "_version")
    return [None if grad is None else _version(grad) for grad in grads]


class Entry(NamedTuple):
    serial: int
    version: int
    sources: Sources

    def is_of(self, grad: Tensor) -> bool:
        return getattr(grad, _SERIAL, None) == self.serial

    def writes_to(self, grad: Tensor) -> int:
        return _version(grad) - self.version


class _Columns(NamedTuple):
    """Entries that all have the same sources. None stands for a parameter without a gradient."""

    parameters: list[Tensor]
    serials: list[int | None]
    versions: list[int | None]
    plain: bool  # no gradient is of a subclass
    sources: Sources

    @classmethod
    def of(cls, parameters: list[Tensor], grads: Grads, sources: Sources) -> "_Columns":
        plain, new = set(map(type, grads)) <= {Tensor, type(None)}, next(_serials)
        # Another optimizer of the same parameter may have numbered a gradient already.
        serials = [None if g is None else g.__dict__.setdefault(_SERIAL, new) for g in grads]
        return cls(parameters, serials, _versions(grads, plain), plain, sources)

    def all_written_in(self, later: "_Columns") -> bool:
        pairs = zip(self.versions, later.versions, strict=True)
        return all(new is None if old is None else new not in (old, None) for old, new in pairs)


class Entries:
    """Usually all are alike, and stay in columns, which cost little to write and to compare."""

    def __init__(self) -> None:
        self._columns: _Columns | None = None
        self._itemised: dict[int, Entry] = {}  # by the parameter's id; empty if there are columns

    def __bool__(self) -> bool:
        return self._columns is not None or bool(self._itemised)

    def copy(self) -> "Entries":
        twin = Entries()
        twin._columns, twin._itemised = self._columns, dict(self._itemised)
        return twin

    def _by_id(self) -> dict[int, Entry]:
        if self._columns is not None:
            parameters, serials, versions, _, sources = self._columns
            for parameter, serial, version in zip(parameters, serials, versions, strict=True):
                if serial is not None and version is not None:
                    self._itemised[id(parameter)] = Entry(serial, version, sources)
            self._columns = None
        return self._itemised

    def get(self, parameter: Tensor) -> Entry | None:
        return self._by_id().get(id(parameter))

    def common(self, parameters: list[Tensor], grads: Grads) -> Sources | None:
        """The sources of all these gradients, if they were entered together and are unchanged."""
        columns = self._columns
        if (
            columns is None
            or not _native.same_objects(parameters, columns.parameters)
            or _versions(grads, columns.plain) != columns.versions
            or attributes(grads, _SERIAL) != columns.serials
        ):
            return None
        return columns.sources

    def enter(self, parameter: Tensor, grad: Tensor, sources: Sources) -> None:
        serial = grad.__dict__.setdefault(_SERIAL, next(_serials))
        self._by_id()[id(parameter)] = Entry(serial, _version(grad), sources)

    def replace_all(self, parameters: list[Tensor], grads: Grads, sources: Sources) -> None:
        present = any(grad is not None for grad in grads)
        self._columns = _Columns.of(parameters, grads, sources) if present else None
        self._itemised = {}

    def add_to_written(self, parameters: list[Tensor], grads: Grads, sources: Sources) -> bool:
        """Adds sources to the gradients that are new or written. Returns whether there were any."""
        if not self:
            self.replace_all(parameters, grads, sources)
            return bool(self)
        if self.common(parameters, grads) is not None:
            return False
        earlier = self._columns
        if earlier is not None and _native.same_objects(parameters, earlier.parameters):
            later = _Columns.of(parameters, grads, merged(earlier.sources, sources))
            if earlier.all_written_in(later):
                self._columns = later
                return True
        written = False
        for parameter, grad in zip(parameters, grads, strict=True):
            entry = self.get(parameter)
            if grad is not None and not (entry and entry.is_of(grad) and not entry.writes_to(grad)):
                self.enter(parameter, grad, merged(entry.sources, sources) if entry else sources)
                written = True
        return written
