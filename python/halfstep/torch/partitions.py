"""PyTorch's ways of spreading a model that leave no mark on its tensors.

Each rank's optimizer then sees only a part, and has to be told the process group. None of them
tells the optimizer, so they are recognised by who calls it and by the objects that are alive.
"""

import gc
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from halfstep.torch import checkpoint
from halfstep.torch.callers import caller_locals
from halfstep.torch.sharding import is_distributed, is_flat_shard, ranks_of

if TYPE_CHECKING:
    from halfstep.torch.optimizer import Optimizer


def is_placeholder_step(groups: Sequence[dict[str, Any]]) -> bool:
    """torch.distributed.checkpoint steps with zero gradients and lr, only to create the state."""
    return all(isinstance(group["lr"], Tensor) or group["lr"] == 0 for group in groups) and (
        caller_locals("torch.distributed.checkpoint.state_dict", "_init_optim_state") is not None
    )


def _unnamed(what: str, remedy: str) -> ValueError:
    return ValueError(
        f"{what}, so without a process_group the ranks would clip and skip apart. {remedy}."
    )


def enclosing_zero(process_group: Any) -> tuple[Any, Any]:
    """The ZeroRedundancyOptimizer that is constructing this optimizer, if any, and the group."""
    module = "torch.distributed.optim.zero_redundancy_optimizer"
    constructor = caller_locals(module, "__init__")
    if constructor is None:
        return None, process_group
    # ZeRO keeps the keyword for itself.
    zero, named = constructor["self"], process_group or constructor["process_group"]
    if named is None and zero.world_size > 1:
        raise _unnamed(
            "ZeroRedundancyOptimizer gives each rank some of the parameters",
            "Pass it process_group=torch.distributed.group.WORLD",
        )
    return zero, named


def ride_in_state_dict(opt: "Optimizer", zero: Any) -> None:
    """ZeroRedundancyOptimizer saves its own groups, and loads behind its optimizer's back."""
    load_into_zero = zero.load_state_dict

    def save(_: Any, state_dict: dict[str, Any]) -> None:
        state_dict["param_groups"][0][checkpoint.RUN_KEY] = checkpoint.save_run(opt)

    def load(state_dict: dict[str, Any]) -> None:
        opt.load_state_dict(checkpoint.own_part(opt, zero.param_groups, state_dict))
        # ZeRO needs only the settings, which it copies to its optimizer before every step.
        groups = [
            {key: value for key, value in loaded.items() if key != "param_names"}
            | {"params": saved["params"]}
            for loaded, saved in zip(opt.param_groups, state_dict["param_groups"], strict=True)
        ]
        load_into_zero({**state_dict, "state": {}, "param_groups": groups})

    zero.register_state_dict_post_hook(save)
    zero.load_state_dict = load  # a hook would run only after ZeRO has replaced the state


def _instances(module: str, name: str) -> list[Any]:
    """Of a class and its subclasses. This searches the whole heap, once for an optimizer."""
    if module not in sys.modules:
        return []
    kinds = [getattr(sys.modules[module], name)]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [found for found in gc.get_referrers(*kinds) if issubclass(type(found), kinds[0])]


def _fsdp1_wrappers(parameters: Sequence[Tensor]) -> list[Any]:
    """Those that have flattened any of these parameters."""
    flattened = {id(p) for p in parameters if is_flat_shard(p)}
    found = _instances("torch.distributed.fsdp", "FullyShardedDataParallel") if flattened else []
    return [w for w in found if not flattened.isdisjoint(map(id, w.parameters()))]


def ddp_wrappers(parameters: Sequence[Tensor]) -> list[Any]:
    """Those that hold any of these parameters."""
    found = _instances("torch.nn.parallel", "DistributedDataParallel") if is_distributed() else []
    ours = set(map(id, parameters))
    return [ddp for ddp in found if not ours.isdisjoint(map(id, ddp.parameters()))]


def _only_replicates(wrapper: Any) -> bool:
    return bool(wrapper.sharding_strategy.name == "NO_SHARD")


def _refuse_unnamed_parts(parameters: Sequence[Tensor]) -> None:
    if not all(map(_only_replicates, _fsdp1_wrappers(parameters))):
        raise _unnamed(
            "these parameters are shards of FullyShardedDataParallel",
            "Pass process_group=model.process_group",
        )
    ours = set(map(id, parameters))
    for stage in _instances("torch.distributed.pipelining.stage", "_PipelineStageBase"):
        apart = getattr(stage, "group_size", 1) > 1
        if apart and not ours.isdisjoint(map(id, stage.submod.parameters())):
            raise _unnamed(
                "these parameters are one stage of a pipeline",
                "Pass the group that holds one copy of every stage",
            )


def _refuse_named_replicas(parameters: Sequence[Tensor], named: Any) -> None:
    replicas = [
        w.process_group if _only_replicates(w) else getattr(w, "_inter_node_pg", None)
        for w in _fsdp1_wrappers(parameters)
    ]
    ours = set(map(id, parameters))
    for ddp in ddp_wrappers(parameters):
        # An optimizer of only some of them may be sharding them by hand.
        trained = {id(p) for p in ddp.parameters() if p.requires_grad}
        replicas += [ddp.process_group] if trained and trained <= ours else []
    if any(len(ranks_of(group) & ranks_of(named)) > 1 for group in replicas if group is not None):
        raise ValueError(
            "process_group spans ranks that hold copies of these parameters, which the norm would "
            "count again. Name only ranks that hold different parts; plain DDP needs no group."
        )


def check_group(parameters: Sequence[Tensor], process_group: Any) -> None:
    """Refuses a group that is missing, or that takes in replicas."""
    if process_group is None and is_distributed():
        _refuse_unnamed_parts(parameters)
    elif is_distributed() and isinstance(process_group, dist.ProcessGroup):
        _refuse_named_replicas(parameters, process_group)
