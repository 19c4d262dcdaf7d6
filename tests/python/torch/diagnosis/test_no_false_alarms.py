"""Healthy runs, however noisy, come out the same to the bit with both watchers attached."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import halfstep.torch as hs
from support.small_models import assert_same, build, step


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.LeakyReLU(0.2), nn.Linear(16, outputs)).half()


def descend(optimizer, loss):
    optimizer.zero_grad()
    optimizer.backward(loss)
    optimizer.step()


def regression(watch, noise, size):
    model = network(4, 1)
    scaler = hs.LossScaler(growth_interval=40)
    optimizer = watch(model, hs.AdamW(model.parameters(), lr=3e-3, scaler=scaler))
    for _ in range(200):
        x = torch.randn(size, 4)
        descend(
            optimizer, functional.mse_loss(model(x.half()).float(), x[:, :1] + noise((size, 1)))
        )
    return model


def gan(watch, penalty):
    generator, critic = models = nn.ModuleList([network(4, 2), network(2, 1)])
    g, d = (watch(m, hs.AdaBelief(m.parameters(), 2e-3, (0.5, 0.9))) for m in models)
    for _ in range(120):
        real, fake = (torch.randn(32, 2) * 0.3 + 2).half(), generator(torch.randn(32, 4).half())
        scores = critic(real.requires_grad_()).float(), critic(fake.detach()).float()
        if penalty:
            slope = torch.autograd.grad(scores[0].sum(), real, create_graph=True)[0].float()
            descend(
                d, (scores[1] - scores[0]).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()
            )
            descend(g, -critic(fake).float().mean())
        else:
            descend(d, (functional.softplus(-scores[0]) + functional.softplus(scores[1])).mean())
            descend(g, functional.softplus(-critic(fake).float()).mean())
    return models


def memorising(watch, family, steps):
    case = build(family)
    optimizer = watch(case.model, hs.AdamW(case.model.parameters(), lr=1e-2))
    for _ in range(steps):
        step(case, optimizer)
    return case.model


RUNS = {
    "one sample a batch": lambda watch: regression(watch, torch.randn, 1),
    "heavy tails": lambda watch: regression(watch, torch.distributions.StudentT(3.0).sample, 8),
    "gan": lambda watch: gan(watch, penalty=False),
    "wasserstein gan": lambda watch: gan(watch, penalty=True),
    "converging to nothing": lambda watch: memorising(watch, "convolutional", 200),
    "gpt2": lambda watch: memorising(watch, "gpt2", 25),
}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 128))]
)
def test_a_healthy_run_raises_no_alarm_and_changes_no_bit(name, seed, caplog):
    watchers, skips = [], []

    def watch(model, optimizer):
        watchers.append((hs.Doctor(model, optimizer), hs.Recovery(optimizer, model, interval=10)))
        optimizer.register_step_post_hook(
            lambda *_: skips.append(optimizer.report.consecutive_skips)
        )
        return optimizer

    torch.manual_seed(seed)
    watched = RUNS[name](watch).state_dict()
    assert not [each.message for each in caplog.records if each.module in ("doctor", "recovery")]
    for doctor, recovery in watchers:
        assert not recovery.rollbacks
        if doctor.finding is not None:  # It keeps the true cause of three overflows in a row.
            assert doctor.finding.cause == "scale-too-high"
            assert max(skips) >= 3
    torch.manual_seed(seed)
    assert_same(watched, RUNS[name](lambda model, optimizer: optimizer).state_dict())
