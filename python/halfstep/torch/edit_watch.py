"""Noticing edits to gradients that still carry the scale of PyTorch's own GradScaler.

That scaler's backward passes reach no ledger, so hooks find the end of each. They cost a Python
call for each parameter, and are dropped when a step shows that the scaler is not in use.
"""

import functools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from halfstep.torch.hooks import GradientHooks
from halfstep.torch.tensors import CPU


@functools.cache
def _writes_by_scaler() -> int:
    """What the scaler's own search for overflows adds to a gradient's version."""
    grad, found, factor = (torch.ones(1, dtype=torch.float32, device=CPU) for _ in range(3))
    torch._amp_foreach_non_finite_check_and_unscale_([grad], found, factor)
    return grad._version


class EditWatch:
    def __init__(self, parameters: Callable[[], Sequence[Tensor]]) -> None:
        watch = weakref.ref(self)

        def on_gradient(_: Tensor) -> None:
            if (alive := watch()) is not None:
                alive._mark_when_pass_ends()

        self._parameters = parameters
        self._hooks = GradientHooks(on_gradient)
        self._marks: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._task = -1

    def start(self, parameters: Sequence[Tensor]) -> None:
        self._hooks.attach(parameters)

    def stop(self) -> None:
        self._hooks.remove()
        self._marks.clear()

    def _mark_when_pass_ends(self) -> None:
        task = torch._C._current_graph_task_id()
        if task != self._task:
            self._task = task
            # Queued twice, to run after the callbacks in which DDP finishes the gradients.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self.mark))

    def mark(self) -> None:
        pairs = ((p, p.grad) for p in self._parameters())
        self._marks = {id(p): (weakref.ref(g), g._version) for p, g in pairs if g is not None}

    def check(self, parameters: Sequence[Tensor], labels: Sequence[str]) -> None:
        """Raises if a gradient was written or replaced since its backward pass."""
        for parameter, label in zip(parameters, labels, strict=True):
            grad, mark = parameter.grad, self._marks.get(id(parameter))
            if grad is None or mark is None:
                continue
            if mark[0]() is not grad or grad._version > mark[1] + _writes_by_scaler():
                raise RuntimeError(
                    f"{label}: the gradient was edited while it still carried the GradScaler's "
                    "scale, so any clipping went too far by that factor. Clip with "
                    "max_grad_norm=..., or use hs.GradScaler, whose unscale_ takes float16. If "
                    "the edit was meant, call opt.accept_grad_edits() after it."
                )
        self._marks.clear()
