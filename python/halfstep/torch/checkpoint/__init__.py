"""An optimizer's state dict, whose layout docs/checkpoints.md describes."""

from halfstep.torch.checkpoint.loading import load
from halfstep.torch.checkpoint.run import RUN_KEY, Run, parse_run, save_run
from halfstep.torch.checkpoint.saving import export, save

__all__ = ["RUN_KEY", "Run", "export", "load", "parse_run", "save", "save_run"]
