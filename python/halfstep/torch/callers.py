"""Recognising PyTorch's wrappers, which tell an optimizer nothing, by their place on the stack."""

import inspect
import sys
from typing import Any


def caller_locals(module: str, function: str) -> dict[str, Any] | None:
    """The local variables of that function, if this call was made from it."""
    frame = inspect.currentframe() if module in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return frame.f_locals
        frame = frame.f_back
    return None
