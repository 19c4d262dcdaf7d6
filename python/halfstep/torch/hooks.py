"""Being told when a backward pass has written a parameter's gradient."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy


def _remove(handles: dict[int, Any]) -> None:
    while handles:
        handles.popitem()[1].remove()


class GradientHooks:
    """One hook on any number of parameters, for as long as this object lives."""

    def __init__(self, hook: Callable[[Tensor], None]) -> None:
        self._hook = hook
        self._handles: dict[int, Any] = {}
        weakref.finalize(self, _remove, self._handles)

    def attach(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Returns those that did not have it yet, and can take it."""
        added = []
        for p in parameters:
            if id(p) not in self._handles and p.requires_grad and not is_lazy(p) and p.is_leaf:
                self._handles[id(p)] = p.register_post_accumulate_grad_hook(self._hook)
                added.append(p)
        return added

    def remove(self) -> None:
        _remove(self._handles)
