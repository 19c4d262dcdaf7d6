"""Rises that no single record proves."""

import math
import random

import pytest

from support.logs.reading import outcome, read


def log_of(losses, start=901):
    return "".join(f"iter {n} loss {loss:.5g}\n" for n, loss in enumerate(losses, start))


def noisy(levels, spread, seed):
    rng = random.Random(seed)
    return [level * rng.lognormvariate(0, spread) for level in levels]


@pytest.mark.parametrize(("before", "after", "spread"), [(18, 12, 0.2), (60, 15, 0.3), (8, 8, 0.1)])
def test_a_loss_that_has_doubled_for_many_records_is_not_healthy(before, after, spread):
    levels = [0.3] * before + [0.6] * after
    found = [outcome(log_of(noisy(levels, spread, seed))) for seed in range(40)]
    first_bad_steps = [step for verdict, step in found if verdict != "healthy"]
    assert len(first_bad_steps) >= 39
    assert sum(abs(step - (901 + before)) <= 1 for step in first_bad_steps) >= 30


@pytest.mark.parametrize("spread", [0.1, 0.3, 0.8])
def test_noise_alone_is_seldom_a_rise(spread):
    verdicts = [outcome(log_of(noisy([0.3] * 60, spread, seed)))[0] for seed in range(50)]
    assert verdicts.count("healthy") >= 48


def test_a_smooth_loss_far_below_its_first_value_may_still_rise():
    findings = read(log_of([0.69, *noisy([0.004] * 40 + [0.02] * 3, 0.03, 0)], 1))
    assert (findings.diagnosis.verdict, findings.diagnosis.first_bad_step) == ("unclear", 42)
    assert 42 in [quote.line for quote in findings.quotes]


def test_a_loss_that_has_all_but_vanished_may_double():
    assert outcome(log_of([2.3, *noisy([1e-4] * 40 + [3e-4] * 9, 0.03, 0)])) == ("healthy", None)


def test_a_rise_like_those_that_the_run_has_come_back_from_is_usual():
    cycle = [0.03] * 20 + [0.06] * 15
    assert outcome(log_of([2.3, *noisy(cycle, 0.03, 0)]))[0] == "unclear"
    assert outcome(log_of([2.3, *noisy(cycle * 3, 0.03, 0)])) == ("healthy", None)


def test_a_spike_that_has_passed_is_no_rise():
    levels = [0.3] * 40 + [3.0] * 6 + [0.3] * 5
    assert outcome(log_of(noisy(levels, 0.05, 0))) == ("healthy", None)


def test_a_penalty_may_grow_from_nothing():
    levels = [0.04 * (1 - math.exp(-n / 40)) for n in range(1, 100)]
    assert outcome(log_of(noisy(levels, 0.1, 0), 1)) == ("healthy", None)


def test_a_small_loss_from_mid_run_is_no_penalty():
    assert outcome(log_of(noisy([1e-4] * 6 + [1e-2] * 4, 0.03, 0), 81)) == ("diverged", 87)


def test_one_record_proves_a_blow_up_only_if_it_stands_for_many_steps():
    losses = [0.35, 0.22, 0.18, 0.16, 90.0]
    assert outcome(log_of(losses)) == ("unclear", 905)
    by_epoch = "".join(f"Epoch {n}: loss {loss}\n" for n, loss in enumerate(losses))
    assert outcome(by_epoch) == ("diverged", 4)


def test_a_steady_climb_is_dated_from_its_foot():
    assert outcome(log_of([450.0 * 3.5**n for n in range(13)])) == ("diverged", 902)


@pytest.mark.parametrize("seed", range(10))
def test_every_step_and_every_tenth_date_a_slow_rise_alike(seed):
    losses = noisy([2 + 5 / (1 + n / 9) + max(0, n - 600) / 25 for n in range(900)], 0.05, seed)
    dense = outcome(log_of(losses, 0))
    sparse = outcome("".join(f"iter {n} loss {losses[n]}\n" for n in range(0, 900, 10)))
    assert dense[0] == sparse[0] == "diverged"
    assert 600 < dense[1] < 630
    assert abs(dense[1] - sparse[1]) <= 20


def test_a_negative_loss_that_leaps_and_stays_up_has_diverged():
    losses = noisy([-5.4] * 12 + [4e4] + [-1.5] * 8, 0.02, 0)
    assert outcome(log_of(losses)) == ("diverged", 913)


@pytest.mark.parametrize(
    ("growth", "verdict"),
    [
        (lambda n: 1 + n / 40, "healthy"),  # as an adapter's does
        (lambda n: 15 if n > 500 else 1, "diverged"),
        (lambda n: 1.04 ** max(0, n - 400), "diverged"),
    ],
)
def test_a_norm_beside_a_level_loss_must_rise_suddenly_or_far(growth, verdict):
    for seed in range(5):
        losses, norms = noisy([0.1] * 600, 0.3, seed), noisy(map(growth, range(600)), 0.3, 9 + seed)
        rows = enumerate(zip(losses, norms, strict=True))
        log = "".join(f"step {n} loss {loss} grad_norm {norm}\n" for n, (loss, norm) in rows)
        assert outcome(log)[0] == verdict


def test_a_rise_in_a_thinned_log_is_dated_to_the_step():
    losses = noisy([2.0] * 21_002 + [9.0] * 2000, 0.02, 0)
    log = "step,loss\n" + "".join(f"{n},{loss:.3f}\n" for n, loss in enumerate(losses))
    assert outcome(log) == ("diverged", 21_002)


def test_a_steep_fall_is_not_the_noise_of_the_climb_after_it():
    assert outcome(log_of([15.0, 13.0, 3.8, 2.4, 1.4, 5.8, 7.0, 10.0])) == ("diverged", 906)


def test_a_divergence_in_two_stages_is_dated_by_the_first():
    losses = noisy([1.5] * 11 + [1.8] + [3.6] * 7 + [7.0] * 21, 0.05, 0)
    norms = noisy([0.6] * 11 + [5.2, 2.4] + [1.4] * 5 + [7.0] * 22, 0.1, 1)
    rows = enumerate(zip(losses, norms, strict=True), 1)
    log = "".join(f"step {10 * n} loss {loss} grad_norm {norm}\n" for n, (loss, norm) in rows)
    assert outcome(log) == ("diverged", 120)


def test_a_spike_is_no_divergence_if_the_loss_has_been_as_low_since():
    losses = [15.2, 43.7, 11911, 48.8, 29.3, 24.5, 33.5, 14.5, 349, 69.8, 37.2, 81.6, 18.8, 68.5]
    assert outcome(log_of(losses))[0] != "diverged"


def test_the_level_that_a_loss_rose_from_holds_none_of_the_rise():
    losses = [0.12, 0.23, 0.17, 0.24, 2.58, 3592.0]
    log = "".join(f"iter {140 + 10 * n} loss {loss}\n" for n, loss in enumerate(losses))
    diagnosis = read(log).diagnosis
    assert diagnosis.first_bad_step == 180
    assert 0.12 <= float(diagnosis.evidence.split("rose from ")[1].split()[0]) <= 0.24


def test_a_divergence_is_dated_by_a_norm_that_was_never_finite_again():
    rows = [(2.0, 1.0)] * 10 + [(2.0, "nan")] * 3 + [(19.0, "nan")] * 10
    log = "".join(f"step {10 * n} loss {x} grad_norm {g}\n" for n, (x, g) in enumerate(rows, 1))
    assert outcome(log) == ("diverged", 110)
