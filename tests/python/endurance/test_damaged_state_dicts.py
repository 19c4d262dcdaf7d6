"""A damaged state dict is refused clearly and changes nothing, or it loads and does no harm."""

import copy
import functools
import re
from collections import Counter
from contextlib import suppress

import pytest
import torch
from damage import damaged
from hypothesis import given, note, settings
from hypothesis import strategies as st

import halfstep.torch as hs

pytestmark = pytest.mark.filterwarnings("ignore")
LENGTHS = [40, pytest.param(1000, marks=pytest.mark.slow)]
SHAPES = [(torch.bfloat16, (2, 2049)), (torch.float16, (3, 2)), (torch.float32, ())]

# Who saves, who loads, and their settings.
CASES = {
    "adamw": (hs.AdamW, hs.AdamW, {"amsgrad": True}),
    "int8": (hs.AdamW, hs.AdamW, {"moments": "int8"}),
    "to-int8": (hs.RAdam, functools.partial(hs.RAdam, moments="int8", master="fp32"), {}),
    "from-int8": (functools.partial(hs.Adam, moments="int8", master="fp32"), hs.Adam, {}),
    "adabelief": (hs.AdaBelief, hs.AdaBelief, {"moments": "bf16"}),
    "lion": (hs.Lion, hs.Lion, {"master": "stochastic"}),
    "sgd": (hs.SGD, hs.SGD, {"momentum": 0.9}),
    "torch-adamw": (torch.optim.AdamW, hs.AdamW, {}),
    "torch-sgd": (torch.optim.SGD, hs.SGD, {"momentum": 0.9}),
}


def parameters(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def loss_of(opt):
    return sum((p.float() - 0.5).square().mean() for p in parameters(opt)) / 16


def train(opt, steps):
    for _ in range(steps):
        opt.zero_grad()
        getattr(opt, "backward", torch.Tensor.backward)(loss_of(opt))
        with suppress(hs.TrainingCollapsed):  # the right answer to a scale of 1e38, in the end
            opt.step()
    return opt


def trained(rule, steps, **options):
    params = [torch.linspace(1, 2, torch.Size(s).numel(), dtype=t).view(s) for t, s in SHAPES]
    params = [torch.nn.Parameter(p) for p in params]
    return train(rule([{"params": params[:2]}, {"params": params[2:]}], **options), steps)


def tensors_of(opt):
    values = [value for state in opt.state.values() for value in state.values()]
    return parameters(opt) + [value for value in values if isinstance(value, torch.Tensor)]


def everything(opt):
    bits = [t.detach().reshape(-1).view(torch.uint8).numpy().tobytes() for t in tensors_of(opt)]
    return bits, opt.state_dict()["param_groups"]


def is_refused(target, state_dict, paths, counts):
    """A refusal is whole sentences of ours, and says which part is at fault."""
    note(f"damaged at {paths}")
    try:
        target.load_state_dict(state_dict)
    except (ValueError, RuntimeError) as error:
        message, refusal = str(error), type(error)
    else:
        counts["loaded"] += 1
        return False
    assert refusal is ValueError or "GradScaler's state dict" in message, message  # as PyTorch's
    assert re.fullmatch(r"(group \d|the |this ).{10,400}[.?]", message), message
    assert re.search(r"group \d|checkpoint|scaler|state dict", message), message
    counts["refused"] += 1
    return True


@pytest.mark.parametrize("examples", LENGTHS)
@pytest.mark.parametrize("case", CASES)
def test_optimizer(case, examples):
    saver, loader, options = CASES[case]
    saved, counts = trained(saver, 2, **options).state_dict(), Counter()

    @settings(max_examples=examples)
    @given(damaged(saved))
    def load(damage):
        opt = trained(loader, 1, lr=0.02, **options)
        before = everything(opt)
        if is_refused(opt, *damage, counts):
            assert everything(opt) == before
            return
        for _ in range(2):
            masters = [opt.master(p) for p in parameters(train(opt, 1))]
            moments = opt.export(torch.nn.Module())[1]["state"].values()
            used = [t for s in moments for key, t in s.items() if key in saved["state"][1]]
            assert all(t.isfinite().all() for t in masters + parameters(opt) + used)
        opt.load_state_dict(copy.deepcopy(opt.state_dict()))

    load()
    print(case, dict(counts))
    assert min(counts["loaded"], counts["refused"]) > 0


@pytest.mark.parametrize("examples", LENGTHS)
@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        (hs.LossScaler, hs.LossScaler),
        (hs.GradScaler, hs.GradScaler),
        (functools.partial(torch.amp.GradScaler, "cpu"), hs.GradScaler),
    ],
    ids=["LossScaler", "GradScaler", "torch"],
)
def test_scaler(saver, loader, examples):
    counts = Counter()

    @settings(max_examples=examples)
    @given(damaged(saver(init_scale=256.0, growth_interval=2).state_dict()), st.booleans())
    def load(damage, overflow):
        scaler = loader(init_scale=8.0)
        before = scaler.state_dict()
        if is_refused(scaler, *damage, counts):
            assert scaler.state_dict() == before
            return
        # A value that does not fit its field must not load as another.
        given_values = {key: float(damage[0][key]) for key in damage[0].keys() & before.keys()}
        found = {key: scaler.state_dict()[key] for key in given_values}
        assert found == pytest.approx(given_values, rel=1e-7, nan_ok=True)
        opt = trained(hs.AdamW, 0, scaler=scaler if loader is hs.LossScaler else None)
        for factor in (1, torch.inf if overflow else 1, 1):
            opt.zero_grad()
            if loader is hs.LossScaler:
                opt.backward(loss_of(opt) * factor)
                opt.step()
            else:
                scaler.scale(loss_of(opt) * factor).backward()
                scaler.step(opt)
                scaler.update()
            assert 0 < scaler.get_scale() < torch.inf
        assert all(t.isfinite().all() for t in tensors_of(opt))
        scaler.load_state_dict(scaler.state_dict())

    load()
    print(dict(counts))
    assert min(counts["loaded"], counts["refused"]) > 0
