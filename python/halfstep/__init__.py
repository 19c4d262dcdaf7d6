"""The mixed-precision optimizer step. The PyTorch optimizers are in `halfstep.torch`."""

from typing import TYPE_CHECKING

from halfstep import _native

__all__ = ["__version__", "target"]

__version__: str = _native.VERSION


def target() -> str:
    """The CPU target in use: `avx512`, `avx2`, `neon` or `portable`.

    Raises RuntimeError if `HALFSTEP_TARGET` names one that this machine cannot run.
    """
    return _native.Context(threads=1).target()


if not TYPE_CHECKING:  # a type checker would take every name for valid

    def __getattr__(name: str) -> None:
        raise AttributeError(
            f"module 'halfstep' has no attribute {name!r}. For the optimizers, write: "
            "import halfstep.torch as hs"
        )
