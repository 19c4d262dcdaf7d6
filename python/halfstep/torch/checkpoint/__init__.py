"""An optimizer's state dict, whose layout docs/checkpoints.md describes."""

# No __all__, which would mark these names as public.
from halfstep.torch.checkpoint.loading import load as load
from halfstep.torch.checkpoint.loading import own_part as own_part
from halfstep.torch.checkpoint.run import RUN_KEY as RUN_KEY
from halfstep.torch.checkpoint.run import parse_run as parse_run
from halfstep.torch.checkpoint.run import save_run as save_run
from halfstep.torch.checkpoint.saving import export as export
from halfstep.torch.checkpoint.saving import save as save
