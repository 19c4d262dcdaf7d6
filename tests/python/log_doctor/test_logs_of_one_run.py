"""A run gets one verdict, whether its log keeps every step, a sample of them, or their means."""

import json
import math
import random
from statistics import fmean

import pytest

from support.logs.reading import outcome, read


def falling(rng, count):
    return [(1 + 4 / (1 + n / 20)) * rng.lognormvariate(0, 0.1) for n in range(count)]


def verdicts_of(losses):
    steps = range(49, len(losses), 50)
    logs = (
        "step,loss\n" + "".join(f"{n},{loss}\n" for n, loss in enumerate(losses)),
        "".join(f"step {n} loss {fmean(losses[n - 49 : n + 1])}\n" for n in steps),
        "".join(f"Epoch {n // 50 + 1}: loss {fmean(losses[n - 49 : n + 1])}\n" for n in steps),
    )
    return {outcome(log)[0] for log in logs}


@pytest.mark.parametrize("seed", range(10))
def test_spikes_that_keep_coming_show_in_single_steps_as_in_means(seed):
    rng = random.Random(seed)
    losses = falling(rng, 2000)
    assert verdicts_of(losses) == {"healthy"}
    for step in range(1200, 1990, 16):
        losses[step + rng.randrange(5)] *= rng.uniform(200, 600)
    assert verdicts_of(losses) == {"diverged"}


def scaled_log(overflows, every):
    """The scale grows back at once, so only the norm shows a skip."""
    lines = [
        f"step {n} loss {loss:.4f} grad_norm {math.inf if n in overflows else 1 + n % 7 / 9:.3f} "
        f"loss_scale 1024\n"
        for n, loss in enumerate(falling(random.Random(0), 2000))
    ]
    return "".join(lines[::every])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("share", "verdict"), [(0.004, "healthy"), (0.25, "skipping")])
def test_skips_that_no_line_counts_are_seen_at_any_interval(seed, share, verdict):
    rng = random.Random(seed)
    overflows = {n for n in range(800, 1980) if rng.random() < share}
    assert {outcome(scaled_log(overflows, every))[0] for every in (1, 10)} == {verdict}


@pytest.mark.parametrize(("earlier", "verdict"), [(0, "nan-loss"), (12, "skipping")])
def test_a_last_nan_is_one_more_skip_if_the_run_has_come_back_from_many(earlier, verdict):
    losses = falling(random.Random(0), 100)
    for n in range(99, 98 - 4 * earlier, -4):
        losses[n] = math.nan
    log = "".join(f"step {10 * n} loss {loss}\n" for n, loss in enumerate(losses))
    assert outcome(log)[0] == verdict


def test_a_sparse_table_is_judged_by_each_of_its_losses():
    steps = [2.1, 1.2, 0.4, 1.0, 0.6, 0.5, 1.3, 0.5] + [2.3 + 0.02 * (n % 3) for n in range(24)]
    means = [1.25, 0.8, 2.35, 2.34, 2.33, 2.34, 2.32, 2.31]
    rows = []
    for n, loss in enumerate(steps, 1):
        rows.append({"step": 10 * n, "train_loss_step": loss})
        if n % 4 == 0:
            rows.append({"step": 10 * n + 5, "train_loss_epoch": means[n // 4 - 1]})
    table = "step,train_loss_epoch,train_loss_step\n" + "".join(
        f"{row['step']},{row.get('train_loss_epoch', '')},{row.get('train_loss_step', '')}\n"
        for row in rows
    )
    lines = "".join(f"{json.dumps(row)}\n" for row in rows)
    assert outcome(table) == outcome(lines)
    assert outcome(table)[0] == "diverged"
    assert read(table).loss_lines.used == len(rows)


def test_the_mean_of_a_whole_run_in_a_column_of_its_own_is_no_last_loss():
    rows = "".join(f"{10 * n},{50 * 0.5**n + 0.1:.4f},\n" for n in range(1, 20))
    assert outcome(f"step,loss,train_loss\n{rows}200,,2.73\n") == ("healthy", None)
