"""Progress bars, which are redrawn many times for each loss, in the styles of several trainers."""

import random

import pytest

from support.logs.reading import column, outcome, read

BARS = [
    "Epoch [1/1]: [{n}/200] {percent}%|## , loss={loss} [00:01<00:02]",
    "Epoch 1: |     | {n}/? [00:01<00:00, 9.1it/s, v_num=0, train_loss={loss}]",
    "Training: {percent}%|## | {n}/200 [00:01<00:02, 9.1batch/s, loss={loss}]",
]


@pytest.mark.parametrize("bar", BARS)
def test_a_loss_that_is_redrawn_is_one_record(bar):
    rng = random.Random(0)
    losses = [round(rng.uniform(0.5, 1.5) * (1 + 9 / n), 4) for n in range(1, 200)]
    states = ((n + later, loss) for n, loss in enumerate(losses, 1) for later in (0, 1))
    findings = read("".join(bar.format(n=n, percent=n // 2, loss=x) + "\r" for n, x in states))
    assert findings.diagnosis.verdict == "healthy"
    assert column(findings, "loss")[: len(losses)] == losses
    assert column(findings, "step")[: len(losses)] == list(range(1, 200))


def test_the_last_state_of_a_bar_stays_with_its_earlier_ones():
    log = "".join(
        f"{10 * n}%|###| {n}/10 [00:0{n - 1}<00:01, 9.0it/s, loss={'nan' if n == 10 else 2 / n}]\r"
        for n in range(1, 11)
    )
    assert column(read(log), "step") == list(range(1, 11))
    assert outcome(log) == ("nan-loss", 10)


@pytest.mark.parametrize("bar", ["{}% \u2501\u2501\u2500 {}/4", "{}%|## | {}/4", "{} {}"])
def test_a_nan_late_in_the_last_epoch_of_a_printed_table(bar):
    def row(epoch, n):
        loss = "nan" if (epoch, n > 1) == (6, True) else 1 + 2 / (4 * epoch + n)
        return f"  {epoch}/9  2G  {loss}  {loss}  {bar.format(25 * n, n)}\n"

    rows = "".join(row(epoch, n) for epoch in range(1, 7) for n in range(1, 5))
    assert outcome("  Epoch  GPU_mem  box_loss  cls_loss\n" + rows) == ("nan-loss", 6)


@pytest.mark.parametrize("glued", ["", "/lib/loader.py:7: UserWarning: slow"])
def test_a_metric_that_is_nan_only_in_the_first_state(glued):
    first = f"Epochs: 0%| | 0/9 [00:00<?, ?epoch/s, loss=2.0, prev_loss=nan]{glued}\n"
    log = first + "".join(
        f"Epochs: 9%|#| {n}/9 [00:01<00:01, 5.0epoch/s, loss={2 / (n + 1)}, prev_loss={2 / n}]\r"
        for n in range(1, 9)
    )
    assert outcome(log) == ("healthy", None)


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        ("ValueError: bad parameter:\ntensor([nan, nan], grad_fn=<MulBackward0>)", "unclear"),
        ("OverflowError: math range error", "unclear"),
        ("KeyboardInterrupt", "healthy"),
    ],
)
def test_a_bar_that_is_redrawn_after_a_crash_shows_no_recovery(error, verdict):
    bars = [f"{n}%|#| {n}/100 [00:01<00:09, 9.0it/s, loss={2 / n:.3f}]\r" for n in range(1, 30)]
    log = "".join(bars) + f"\nTraceback (most recent call last):\n{error}\n{bars[-1]}"
    assert outcome(log)[0] == verdict


def test_the_number_of_epochs_in_the_settings_is_no_count():
    log = "epochs: 2\n" + "".join(
        f"Loss: {'nan' if n > 12 else 2 / (n + 1)}: 9%|#| {n % 10 + 1}/10 [00:01<00:01, 9it/s]\r"
        for n in range(20)
    )
    assert outcome(log) == ("nan-loss", 14)


def test_a_range_of_steps_may_part_a_loss_from_its_name():
    log = "".join(
        f"9%|#| {100 * n + 7}/999 [00:01<00:09, avg. loss [{100 * n - 49}-{100 * n}]: {x}]\r"
        for n, x in enumerate([370.5, -253.25, -325.5, -327.0], 1)
    )
    assert column(read(log), "loss") == [370.5, -253.25, -325.5, -327.0]


def test_a_finished_bar_that_is_drawn_twice_counts_once():
    log = "".join(
        f"100%|###| 47/47 [00:01<00:00, {rate}it/s, loss={2 / n}]\r"
        for n in range(1, 6)
        for rate in (648.5, 647.3)
    )
    assert column(read(log), "loss") == [2 / n for n in range(1, 6)]


def test_a_named_evaluation_loss_takes_its_step_from_the_training_bar():
    def bar(n, total):
        return f"\r{100 * n // total:3}%|## | {n}/{total} [00:01<00:02, 9.1it/s]"

    log = "".join(
        f"{bar(step, 600)}\n{bar(0, 13)}\x1b[A\r     \r\n\r\x1b[A"
        f"{{'eval_loss': '{300 / step}', 'epoch': '{step / 700:.4}'}}\n"
        f"{bar(step, 600)}\n{bar(13, 13)}\x1b[A\n"
        for step in range(100, 700, 100)
    )
    assert column(read(log, loss="eval_loss"), "step") == list(range(100, 700, 100))


def test_a_last_word_of_a_nan_is_dated_in_the_count_of_the_losses():
    def bar(n):
        return f"{100 * n // 47:3}%|## | {n}/47 [00:01<00:02, 9.1it/s]"

    log = "".join(
        f"Starting epoch {n}\n{bar(0)}\r{bar(47)}\ntrain_loss_epoch: {2 / n}\n" for n in range(1, 6)
    )
    last = f"Starting epoch 6\n{bar(0)}Stopping training due to NaN loss in training step\n"
    assert outcome(log + last) == ("nan-loss", 5 * 47)
