"""Writing a state dict, as `torch.optim` packs it. It shares the live state's tensors if it can."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from halfstep.torch.callers import caller_locals
from halfstep.torch.checkpoint.run import RUN_KEY, save_run
from halfstep.torch.checkpoint.shards import to_shards
from halfstep.torch.state import MASTER_KEYS, State, keys_of, read_moment, stored_moments
from halfstep.torch.tensors import CPU, local

if TYPE_CHECKING:
    from halfstep.torch.optimizer import Optimizer


def _complete(state: State, parameter: Tensor, needed: tuple[str, ...]) -> State:
    # A moment may have been switched on after this parameter's last step.
    zeros = {
        name: torch.zeros_like(local(parameter), dtype=torch.float32)
        for name in needed
        if stored_moments(state, name) is None
    }
    # torch.optim counts in floats, and a double keeps counting past 2^24.
    step = torch.as_tensor(state.get("step", 0), dtype=torch.float64, device=CPU)
    return state | zeros | {"step": step}


def _packed(opt: "Optimizer", stored: Callable[[State, Tensor], State]) -> dict[str, Any]:
    ids: dict[int, int] = {}  # a parameter that is listed twice has its first place's
    states, groups, place = {}, [], 0
    for index, group in enumerate(opt.param_groups):
        needed = opt._settings(group, index).moment_names
        for parameter in group["params"]:
            if ids.setdefault(id(parameter), place) == place and opt.state.get(parameter):
                states[place] = stored(
                    _complete(opt.state[parameter], parameter, needed), parameter
                )
            place += 1
        groups.append(group | {"params": [ids[id(p)] for p in group["params"]]})
    return {"state": states, "param_groups": groups}


def _stock_state(state: State, names: tuple[str, ...]) -> State:
    ours = {*MASTER_KEYS.values(), *(key for name in names for key in keys_of(name))}
    stock = {key: value for key, value in state.items() if key not in ours}
    for index, name in enumerate(names):
        if stored_moments(state, name) is not None:
            stock[name] = read_moment(state, name, index).clone()
    return stock


def export(opt: "Optimizer") -> dict[str, Any]:
    names = opt._moment_names
    state_dict = _packed(opt, lambda state, p: to_shards(_stock_state(state, names), p, names))
    for group in state_dict["param_groups"]:
        for key in ("master", "moments", RUN_KEY):
            group.pop(key, None)
    return state_dict


def save(opt: "Optimizer") -> dict[str, Any]:
    for pre_hook in opt._optimizer_state_dict_pre_hooks.values():
        pre_hook(opt)
    by_dcp = caller_locals("torch.distributed.checkpoint.state_dict", "_get_optim_state_dict")
    names, for_sending = opt._moment_names, by_dcp is not None
    state_dict = _packed(opt, lambda state, p: to_shards(state, p, names, for_sending))
    state_dict["param_groups"][0][RUN_KEY] = save_run(opt)
    for post_hook in opt._optimizer_state_dict_post_hooks.values():
        state_dict = post_hook(opt, state_dict) or state_dict
    return state_dict
