"""Stopping another library's optimizer from stepping on gradients that `opt.backward` scaled."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from halfstep.torch.ledger import Ledger, all_ledgers, ledgers_of
from halfstep.torch.scaler import Ticket
from halfstep.torch.sources import Origin

# Walking a graph is slow, so only an optimizer's first losses are searched.
_SEARCHES = 8


def _parameters_behind(loss: Tensor) -> Iterator[Tensor]:
    waiting: list[Any] = [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
            yield node.variable
        following = {earlier for earlier, _ in getattr(node, "next_functions", ())} - seen
        seen |= following
        waiting += following


class Strays:
    """The parameters that an optimizer's losses reach, and that no halfstep optimizer holds."""

    def __init__(self) -> None:
        self._found: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._ledger: Ledger | None = None
        self._searches = 0

    def _parameters(self) -> list[Tensor]:
        return list(self._found.values())

    def search(self, loss: Tensor) -> None:
        if self._searches == _SEARCHES:
            return
        self._searches += 1
        reached = list(_parameters_behind(loss))
        owners = ledgers_of(reached)
        self._found.update(
            (id(p), p) for p, owner in zip(reached, owners, strict=True) if not owner
        )
        if self._found and self._ledger is None:
            self._ledger = Ledger(self._parameters, None, of_strays=True)
            _guard_other_optimizers()


@functools.cache
def _guard_other_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_refuse_scaled))


def _refuse_scaled(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    ledgers = [ledger for ledger in all_ledgers() if ledger.of_strays]
    if not ledgers or hasattr(optimizer, "_ledger"):
        return
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for ledger in ledgers:
        for p in parameters:
            sources = () if p.grad is None else ledger.sources(p, p.grad)
            scaled = any(isinstance(s, Ticket) and s.scaler._advances_itself for s in sources)
            # One who has edited it may have unscaled it. A wrapper's parameters are ours.
            if scaled and Origin.EDITED not in sources and ledgers_of([p]) == [None]:
                raise RuntimeError(
                    f"{type(optimizer).__name__} would step on gradients that opt.backward has "
                    "multiplied by its loss scale. Use one hs.GradScaler for both optimizers, or "
                    "without float16, loss.backward()."
                )
