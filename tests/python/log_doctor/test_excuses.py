"""Rises of the loss that a schedule or a GAN's game explains, beside twins that it does not."""

import math
import random

import pytest

from support.logs.reading import outcome, read

SEEDS = range(5)


def log_of(seed, spread=0.03, every=1, **columns):
    """Losses get noise, and settings do not."""
    rng = random.Random(seed)
    lines = []
    for step, values in enumerate(zip(*columns.values(), strict=True), 1):
        shown = (
            f"{name} {value * (rng.lognormvariate(0, spread) if 'loss' in name else 1):.5g}"
            for name, value in zip(columns, values, strict=True)
        )
        lines.append(f"step {step} | {' | '.join(shown)}\n")
    return "".join(lines[every - 1 :: every])


@pytest.mark.parametrize(("last", "verdict"), [(0.3, "healthy"), (5.0, "diverged")])
def test_a_warm_restart_is_compared_with_the_steps_at_its_own_rate(last, verdict):
    rates = [1e-2] * 30 + [1e-4] * 30 + [1e-2] * 6
    losses = [0.3] * 30 + [0.08] * 30 + [last] * 6
    assert outcome(log_of(0, loss=losses, lr=rates))[0] == verdict
    assert outcome(log_of(0, loss=losses)) == ("diverged", 61)


@pytest.mark.parametrize(("last", "verdict"), [(0.2, "unclear"), (3.0, "diverged")])
def test_a_paste_that_begins_in_the_trough_before_a_warm_restart(last, verdict):
    rates = [1e-4, 6e-5, 3e-5, 1e-5, 1e-6] + [1e-2] * 5
    losses = [0.02] * 5 + [last] * 5
    assert outcome(log_of(0, loss=losses, lr=rates)) == (verdict, 6)
    assert outcome(log_of(0, loss=losses, lr=[1e-4] * 5 + [1e-2] * 5)) == ("diverged", 6)


WEIGHTS = [min(1, step / 400) for step in range(1, 601)]


def annealed(weights):
    return [3 + 6 / step + 12 * weight for step, weight in enumerate(weights, 1)]


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("name", ["beta", "kl_weight", "l1_coeff", "lambda_sparse"])
def test_a_loss_that_rises_with_the_weight_of_a_term_is_not_diverged(name, every):
    for seed in SEEDS:
        found = read(log_of(seed, every=every, loss=annealed(WEIGHTS), **{name: WEIGHTS})).diagnosis
        assert found.verdict == "unclear"
        assert "weight of one of its terms" in found.evidence


@pytest.mark.parametrize(
    "beside", [{"beta": [0.5] * 600}, {"beta1": WEIGHTS}, {"weight_decay": WEIGHTS}, {}]
)
def test_no_other_setting_explains_that_rise(beside):
    assert outcome(log_of(0, loss=annealed(WEIGHTS), **beside))[0] == "diverged"


def test_a_blow_up_after_the_weight_has_settled_is_diverged():
    losses = annealed(WEIGHTS)[:500] + [200.0] * 100
    assert outcome(log_of(0, loss=losses, beta=WEIGHTS))[0] == "diverged"


@pytest.mark.parametrize(("level", "verdict"), [(0.9, "unclear"), (5.0, "diverged")])
def test_a_rise_that_takes_back_little_of_the_gains_may_be_a_curriculum(level, verdict):
    losses = [0.3 + 6 * math.exp(-step / 30) for step in range(400)] + [level] * 200
    for seed in SEEDS:
        assert outcome(log_of(seed, loss=losses)) == (verdict, 401)


def test_a_blow_up_that_settles_as_low_is_no_curriculum():
    losses = [0.3 + 6 * math.exp(-step / 30) for step in range(400)] + [20, 9, 4] + [0.9] * 200
    assert outcome(log_of(0, loss=losses)) == ("diverged", 401)


GENERATOR = [0.25] * 60 + [0.8] * 540


def test_a_gan_may_rise_to_its_balance():
    for seed in SEEDS:
        assert outcome(log_of(seed, d_loss=[1.35] * 600, g_loss=GENERATOR)) == ("healthy", None)
        assert outcome(log_of(seed, box_loss=[1.35] * 600, cls_loss=GENERATOR))[0] == "unclear"


@pytest.mark.parametrize("start", [100, 500])
@pytest.mark.parametrize("after", [[7.0], [900.0, 60.0, 3.0]])
def test_a_gan_that_loses_its_balance_is_not_healthy(start, after):
    generator = (GENERATOR[:start] + after + after[-1:] * 600)[:600]
    assert outcome(log_of(0, d_loss=[1.35] * 600, g_loss=generator))[0] == "diverged"
