"""Reading the stack: for the user's own line, and for wrappers that tell an optimizer nothing."""

import inspect
import sys
import warnings
from typing import Any


def caller_locals(module: str, function: str) -> dict[str, Any] | None:
    """The local variables of that function, if this call was made from it."""
    frame = inspect.currentframe() if module in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return frame.f_locals
        frame = frame.f_back
    return None


def warn_caller(message: str) -> None:
    """From the user's line, however many wrappers lie between."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("halfstep", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
