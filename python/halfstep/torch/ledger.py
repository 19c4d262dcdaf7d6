"""Which loss scale each gradient carries.

A scaled backward pass may leave gradients on any optimizer's parameters, so every optimizer keeps
a ledger, and each such pass is entered in all of them. Whatever else changes a gradient is seen
only afterwards, and `Ledger.sources` works out what it was.
"""

import itertools
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from halfstep.torch.engine import is_capturing
from halfstep.torch.entries import Entries, Grads
from halfstep.torch.hooks import GradientHooks
from halfstep.torch.scaler import LossScaler, Ticket
from halfstep.torch.sources import Origin, Sources, common_ticket
from halfstep.torch.tensors import attributes, gradients, local

_PLAIN: Sources = (Origin.PLAIN,)

_clock = itertools.count()
_ledgers: "weakref.WeakValueDictionary[int, Ledger]" = weakref.WeakValueDictionary()
_ledgers_lock = threading.RLock()


class Pass:
    """A scaled backward pass. The autograd engine keeps it alive for as long as it runs."""

    def __init__(self) -> None:
        self.tickets: list[Ticket] = []


def _is_zero(grad: Tensor) -> bool:
    # A captured pass cannot look, and accumulating onto old gradients in a graph is not usual.
    return is_capturing(grad.device) or not local(grad).any()


class Ledger:
    def __init__(
        self, parameters: Callable[[], list[Tensor]], process_group: Any, of_strays: bool = False
    ) -> None:
        self.process_group, self.of_strays = process_group, of_strays
        self.leading = False  # its optimizer is starting the next pass
        self.thread: int | None = None  # that last stepped or zeroed
        self.factor = 1.0  # deferred to the next step, as is the other
        self.device_factor: Tensor | None = None
        self._parameters = weakref.WeakMethod(parameters)
        self._entries = Entries()
        self._open: tuple[weakref.ref[Pass], list[Ticket]] | None = None
        self._last_pass: Sources = ()
        self._unspent: Sources = ()  # the last pass, until a step
        self._stepped = False  # the entered gradients have been used
        self._last_used = next(_clock)
        # Not empty if a plain pass has run since. A hook can append without running any Python.
        self._plain_pass: deque[Tensor] = deque(maxlen=1)
        self._hooks = GradientHooks(self._plain_pass.append)
        with _ledgers_lock:
            _ledgers[next(_clock)] = self

    def parameters(self) -> list[Tensor]:
        method = self._parameters()
        return [] if method is None else method()

    def saved(self) -> Callable[[], None]:
        """A function that puts the ledger back as it is now."""
        fields, plain = vars(self) | {"_entries": self._entries.copy()}, list(self._plain_pass)

        def restore() -> None:
            vars(self).update(fields)
            self._plain_pass.clear()
            self._plain_pass.extend(plain)

        return restore

    # Reading.

    def sources(self, parameter: Tensor, grad: Tensor, starting: bool = False) -> Sources:
        """`starting` a backward pass, zeros are a fresh start. Before a step they may be what
        stock clipping left of gradients whose norm overflowed."""
        entry = self._entries.get(parameter)
        if entry is None:
            return _PLAIN
        replaced, writes = not entry.is_of(grad), entry.writes_to(grad)
        if not replaced and writes == 0:
            return entry.sources
        if not any(isinstance(source, Ticket) for source in entry.sources):
            return _PLAIN
        if replaced and (self._plain_pass or self._stepped):
            return _PLAIN
        if (starting or self._stepped) and _is_zero(grad):
            return ()
        # In its second forward pass, DDP moves gradients that are views into new buckets.
        if replaced and starting and grad._base is not None:
            return entry.sources
        if not self._plain_pass:
            return (*entry.sources, Origin.EDITED)
        # Two writes after a step are the usual zeroing and the next backward pass.
        return _PLAIN if self._stepped and writes > 1 else (*entry.sources, Origin.PLAIN)

    def _survey(self, starting: bool = False) -> list[tuple[Tensor, Tensor, Sources]]:
        pairs = ((p, p.grad) for p in self.parameters())
        return [(p, grad, self.sources(p, grad, starting)) for p, grad in pairs if grad is not None]

    def ticket(self, parameters: list[Tensor], grads: Grads, labels: list[str]) -> Ticket | None:
        """The one scale that these gradients carry, if any. Raises if there is no such one."""
        self._catch_up()
        if not self._entries:
            return None
        if (common := self._entries.common(parameters, grads)) is not None:
            first = next(i for i, grad in enumerate(grads) if grad is not None)
            return common_ticket([(common, labels[first])])
        first_seen: dict[Sources, str] = {}
        plain = []
        for parameter, grad, label in zip(parameters, grads, labels, strict=True):
            if grad is not None:
                sources = self.sources(parameter, grad)
                first_seen.setdefault(sources, label)
                plain += [grad] if sources == _PLAIN else []
        # Zeros that were filled in for unused parameters fit any scale.
        if plain and any(s not in ((), _PLAIN) for s in first_seen) and all(map(_is_zero, plain)):
            del first_seen[_PLAIN]
        return common_ticket(first_seen.items())

    def after_plain_pass(self) -> bool:
        return bool(self._plain_pass)

    def has_had_scaled_pass(self) -> bool:
        return bool(self._last_pass)

    def grad_scaler(self) -> LossScaler | None:
        """That of the hs.GradScaler, if one scaled the last backward pass."""
        sources = () if self._plain_pass else self._last_pass
        scalers = (t.scaler for t in sources if isinstance(t, Ticket))
        return next((scaler for scaler in scalers if not scaler._advances_itself), None)

    def may_be_copies(self) -> bool:
        """Whether gradients that were set by hand may have come from a scaled pass."""
        if not self._unspent or self._plain_pass:
            return False
        return any(p.grad is not None and not self._entries.get(p) for p in self.parameters())

    # Scaled backward passes.

    def open_pass(self, running: Pass) -> None:
        self.close_pass()  # one that failed
        parameters = self.parameters()
        grads = gradients(parameters)
        present = [grad for grad in grads if grad is not None]
        # Zeroing these may have gone unseen, as it does through `grad.data`. Looking waits for a
        # GPU, where only the leader does it: a GAN's other network always holds used gradients.
        used = self._stepped and (self.leading or all(attributes(present, "is_cpu")))
        common = self._entries.common(parameters, grads)
        if common is None or (common and used and all(map(_is_zero, present))):
            self._settle(self._survey(starting=True) if present else [], used)
        self.leading = False
        self._plain_pass.clear()
        self._open = weakref.ref(running), running.tickets

    def _settle(self, survey: list[tuple[Tensor, Tensor, Sources]], used: bool) -> None:
        """Enters the gradients afresh. Plain and `used` ones count for nothing if all are zero."""
        zeroed = all(_is_zero(grad) for _, grad, s in survey if s is _PLAIN or (s and used))
        self._entries = Entries()
        for parameter, grad, sources in survey:
            cleared = zeroed and (sources is _PLAIN or used)
            self._entries.enter(parameter, grad, () if cleared else sources)

    def close_pass(self) -> None:
        """Whatever has changed since it opened carries its scale."""
        if self._open is not None:
            tickets, self._open = tuple(self._open[1]), None
            self._enter_pass(tickets)

    def _catch_up(self) -> None:
        """For a step before the pass has ended, as from a gradient's hook."""
        if self._open is None:
            return
        if self._open[0]() is None and any(p.grad is not None for p in self.parameters()):
            raise RuntimeError(
                "a scaled backward pass failed part of the way. Call opt.zero_grad() first."
            )
        self._enter_pass(tuple(self._open[1]))

    def _enter_pass(self, tickets: Sources) -> None:
        parameters = self.parameters()
        if self._entries.add_to_written(parameters, gradients(parameters), tickets):
            self._stepped, self._last_pass, self._unspent = False, tickets, tickets
            # So that a gradient from a plain pass can be told from one that the user made.
            hooked = self._hooks.attach(parameters)
            if not self.of_strays and any(p._backward_hooks for p in hooked):
                warnings.warn(
                    "a parameter has a gradient hook, which sees the gradient times the loss "
                    "scale. If it clips, use max_grad_norm in its place.",
                    stacklevel=1,
                )
        self._plain_pass.clear()

    # What the optimizer and the user say.

    def accept_edits(self) -> None:
        copies = self.may_be_copies()
        for parameter, grad, sources in self._survey():
            if copies and not self._entries.get(parameter):
                sources = self._unspent
            self._entries.enter(parameter, grad, tuple(s for s in sources if s != Origin.EDITED))

    def declare(self, sources: Sources, parameters: Sequence[Tensor] | None = None) -> None:
        """Takes these parameters' gradients, by default all, to be made of `sources`."""
        if parameters is None:
            everything = self.parameters()
            self._entries.replace_all(everything, gradients(everything), sources)
        for parameter in parameters or ():
            if parameter.grad is not None:
                self._entries.enter(parameter, parameter.grad, sources)
        self._stepped, self._last_used = False, next(_clock)
        self._plain_pass.clear()

    def note_step(self) -> None:
        self._stepped, self._unspent = True, ()
        self._last_used, self.thread = next(_clock), threading.get_ident()
        self.factor, self.device_factor = 1.0, None

    def note_zeroed(self) -> None:
        self.declare(())
        self.thread = threading.get_ident()
        if self._open is not None and self._open[0]() is None:
            self._open = None
        self.factor, self.device_factor = 1.0, None


def all_ledgers() -> list[Ledger]:
    """Oldest first."""
    with _ledgers_lock:
        return list(_ledgers.values())


def ledgers_of(parameters: Sequence[Tensor]) -> list[Ledger | None]:
    """For each parameter, the ledger of the optimizer that holds it.

    Of several, it is the one with a deferred factor, or else the last used.
    """
    ledgers = [ledger for ledger in all_ledgers() if not ledger.of_strays]
    ledgers.sort(key=lambda it: (it.factor != 1 or it.device_factor is not None, it._last_used))
    owners = {id(p): ledger for ledger in ledgers for p in ledger.parameters()}
    return [owners.get(id(p)) for p in parameters]


@contextmanager
def keeping_scale(parameters: Sequence[Tensor]) -> Iterator[None]:
    """For edits to these parameters' gradients that leave them as scaled as they were."""
    edited = set(map(id, parameters))
    ledgers = (it for it in all_ledgers() if not edited.isdisjoint(map(id, it.parameters())))
    surveys = [(ledger, ledger._survey()) for ledger in ledgers if ledger._entries]
    yield
    for ledger, survey in surveys:
        for parameter, grad, sources in survey:
            ledger._entries.enter(parameter, grad, sources)
