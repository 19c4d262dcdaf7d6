"""A level loss is doubted only if the log says that the level is an untrained model's."""

import math
import random

import pytest

from support.logs.reading import outcome, read

HEALTHY = ("healthy", None)
WOBBLE = (1.0, 1.004, 0.997, 1.002, 0.995, 1.003, 0.999, 1.001)


def log(line, level, start=5000, stride=10, fall=0.0, wobble=WOBBLE):
    losses = (level * factor * (1 - fall) ** n for n, factor in enumerate(wobble))
    return "".join(
        line.format(n=start + stride * n, loss=f"{loss:.4f}", lr=f"{1e-4 - 1e-7 * n:.4g}") + "\n"
        for n, loss in enumerate(losses)
    )


def reason(text):
    diagnosis = read(text).diagnosis
    assert diagnosis.verdict == "unclear"
    return diagnosis.evidence


@pytest.mark.parametrize(
    ("accuracy", "loss"),
    [
        ("acc 0.04", math.log(25)),
        ("Accuracy: 4.1%", math.log(25)),
        ("train_acc=0.0", 41.0),
        ("Prec@1 0.000 (0.120) Prec@5 1.562 (0.900)", 5.9),
        ("top-1 4.0 top-5 20.0", math.log(25)),
    ],
)
def test_an_accuracy_at_chance_is_doubted_once_the_run_has_had_time(accuracy, loss):
    line = "step {n} loss {loss} " + accuracy
    assert "no better than a guess" in reason(log(line, loss))
    assert outcome(log(line, loss, start=10)) == HEALTHY
    assert outcome(log(line, loss, fall=0.05)) == HEALTHY


@pytest.mark.parametrize(
    ("accuracy", "loss"),
    [("acc 0.31", 3.2), ("acc 0.0", 0.03), ("val_acc 0.0", 3.2), ("acc 0/64", 3.2)],
)
def test_a_hard_task_a_regression_and_other_numbers_are_not_taken_for_chance(accuracy, loss):
    assert outcome(log("step {n} loss {loss} " + accuracy, loss)) == HEALTHY


def test_a_table_has_an_accuracy_too():
    assert "4.0%" in reason("step,loss,train/accuracy\n" + log("{n},{loss},0.04", math.log(25)))


def test_an_accuracy_that_turns_to_nan_is_still_an_alarm():
    text = "".join(f"step {n} loss 2.{9 - n} acc {'nan' if n else 0.5}\n" for n in range(5))
    assert "reports a NaN" in reason(text)


@pytest.mark.parametrize(("loss", "fall"), [(0.55, 0.0), (-20.0, -0.5)])
def test_an_accuracy_that_is_the_same_in_every_epoch_is_doubted(loss, fall):
    line = "epoch {n} loss {loss} accuracy "
    assert "76.12% in every epoch" in reason(log(line + "0.7612", loss, 20, 1, fall))
    assert outcome(log(line + "1.0", loss, 20, 1, fall)) == HEALTHY


@pytest.mark.parametrize(
    "line",
    [
        "step {n} lm_loss {loss}",
        "step {n} xent {loss}",
        "{{'loss': {loss}, 'learning_rate': {lr}, 'epoch': 0.4}}",
    ],
)
def test_an_excerpt_may_begin_after_a_cross_entropy_has_broken(line):
    assert "ignores its input" in reason(log(line, 40.0))
    assert outcome(log(line, 3.1)) == HEALTHY
    assert outcome(log(line, 9.0, fall=0.02)) == HEALTHY


def test_a_perplexity_says_how_high_a_loss_in_bits_is():
    assert "ignores its input" in reason(log("step {n} loss {loss} ppl 2048.0", 11.0))
    assert outcome(log("step {n} loss {loss} ppl 256.0", 8.0)) == HEALTHY


def test_a_high_cross_entropy_is_expected_during_the_warmup():
    line = "{{'loss': {loss}, 'learning_rate': {n}e-07, 'epoch': 0.01}}"
    assert outcome(log(line, 10.8, start=1, stride=1)) == HEALTHY


def test_a_loss_of_unknown_kind_is_doubted_only_if_it_is_as_even_as_a_guess():
    line = "step {n} loss {loss}"
    assert "so even" in reason(log(line, 9.2))
    assert "among 2 classes" in reason(log(line, 0.699))
    assert outcome(log(line, 9.2, wobble=(1, 1.1, 0.9, 1.05, 0.93, 1.02))) == HEALTHY
    assert outcome(log(line, 105.0)) == HEALTHY


def test_the_loss_of_a_guess_is_doubted_after_300_steps_without_a_warmup():
    line = "step {n} loss {loss}"
    assert "among 10 classes" in reason(log(line, 2.31, start=1, stride=50))
    assert outcome(log(line, 2.31, start=1, stride=5)) == HEALTHY
    assert outcome(log(line + " lr {n}e-6", 2.31, start=1, stride=50)) == HEALTHY


@pytest.mark.parametrize("name", ["lr", "grad_norm"])
def test_a_rate_or_a_norm_of_zero_is_doubted_unless_it_may_be_rounded(name):
    line = "step {n} loss {loss} " + name
    assert "is 0 in the last 4 records" in reason(log(line + " 0.0", 1.5))
    assert "is 0 in the last 4 records" in reason(log(line + " 0.000e+00", 1.5))
    assert outcome(log(line + " 0.0000", 1.5)) == HEALTHY
    assert outcome(log(line + " 0.0", 1.5, fall=0.05)) == HEALTHY


def test_a_schedule_may_end_at_zero():
    text = log("step {n} loss {loss} lr {lr}", 1.5) + "step 5080 loss 1.5 lr 0.0\n"
    assert outcome(text) == HEALTHY


@pytest.mark.parametrize("fall", [0.0, -0.005])
def test_a_loss_that_has_not_fallen_since_the_second_epoch_is_doubted(fall):
    line, even = "epoch {n} loss {loss}", (1.0, 1.001, 1.0, 0.999, 1.0, 1.001)
    text = "epoch 1 loss 4.2\n" + log(line, 1.5, 2, 1, fall, even)
    assert "is not 1% below the first third" in reason(text)
    assert outcome(log(line, 1.5, 60, 1, fall, even)) == HEALTHY
    assert outcome(log(line + " d_loss 0.6", 1.5, 1, 1, fall, even)) == HEALTHY


def test_a_rough_loss_may_be_level_from_the_start():
    rng = random.Random(0)
    wobble = [rng.lognormvariate(0, 0.3) for _ in range(2000)]
    assert outcome(log("step {n} loss {loss}", 0.12, 1, 1, wobble=wobble)) == HEALTHY


def test_each_run_of_a_table_is_asked_whether_it_learns():
    rows = "".join(f"{1000 * n},{4 * 0.9**n:.4f},{1.5 + n % 2 / 1e3}\n" for n in range(8))
    runs = read("Step,good - loss,stuck - loss\n" + rows).runs
    assert {run.name: run.diagnosis.verdict for run in runs} == {
        "good": "healthy",
        "stuck": "unclear",
    }


def test_a_few_losses_that_fall_in_leaps_are_falling():
    losses = (11.0, 9.1, 8.6, 8.8, 6.4, 6.3)
    text = "".join(f"step {2000 + n} lm loss {loss}\n" for n, loss in enumerate(losses))
    assert outcome(text) == HEALTHY


def test_a_loss_that_is_exactly_that_of_a_guess_needs_no_time():
    exact = (1.0002, 1.0001, 1.0, 1.0002, 0.9999, 1.0001)
    line = "step {n} loss {loss}"
    assert "among 7 classes" in reason(log(line, math.log(7), start=10, wobble=exact))
    assert outcome(log(line, 2.0, start=10, wobble=exact)) == HEALTHY


@pytest.mark.parametrize(("line", "level"), [("loss {loss}", 3e4), ("lm loss {loss}", 500.0)])
def test_an_excerpt_may_begin_after_the_blow_up(line, level):
    line = "step {n} " + line
    assert outcome(log(line, level, start=200))[0] == "unclear"
    assert outcome(log(line, level, start=200, fall=0.1)) == HEALTHY


def test_a_large_loss_beside_a_good_accuracy_is_a_sum():
    assert outcome(log("step {n} loss {loss} accuracy 0.61", 3e5)) == HEALTHY
    assert "so large" in reason(log("step {n} loss {loss} accuracy 10.2%", 3e5))


@pytest.mark.parametrize(
    ("rate", "verdict"), [(1.0, "unclear"), (100.0, "unclear"), (0.4, "healthy")]
)
def test_every_word_may_be_wrong(rate, verdict):
    assert outcome(log(f"step {{n}} loss {{loss}} valid WER {rate}", 2.9))[0] == verdict


def test_a_loss_that_is_rounded_to_nothing_has_fallen():
    losses = ["0.0212", *["0.0000"] * 3, "0.0001", *["0.0000"] * 2]
    assert outcome("".join(f"Epoch {n}, Loss: {x}\n" for n, x in enumerate(losses, 1))) == HEALTHY


@pytest.mark.parametrize(("first", "level"), [(2.4, 2.33), (140.0, 3.5)])
def test_a_run_that_broke_at_once_never_falls(first, level):
    rng = random.Random(0)
    losses = [first] + [level * rng.gauss(1, 0.03) for _ in range(300)]
    losses[20] = 900.0
    text = "".join(f"step {10 * n} loss {loss}\n" for n, loss in enumerate(losses, 1))
    assert "not seen to learn" in reason(text)


def test_a_loss_that_is_still_coming_down_from_a_blow_up_is_not_healthy():
    losses = [9.6e11, 2.7e10, 1.4e8, 7e5]
    assert "so large" in reason("".join(f"Epoch {n}: loss {x}\n" for n, x in enumerate(losses)))


@pytest.mark.parametrize(("start", "verdict"), [(1, "unclear"), (5000, "healthy")])
def test_a_blow_up_at_the_start_must_be_followed_by_learning(start, verdict):
    losses = [5.9, 800.0, 90.0, 12.0] + [5.8 * factor for factor in WOBBLE * 3]
    text = "".join(f"step {n} loss {loss}\n" for n, loss in enumerate(losses, start))
    assert outcome(text)[0] == verdict


@pytest.mark.parametrize("counter", ["step {n}00", "Epoch {n}:"])
@pytest.mark.parametrize(
    ("losses", "verdict"),
    [
        ([900.0, 4.4, 3.9, 4.3, 4.0, 4.5, 3.9, 4.2, 4.3], "unclear"),
        ([900.0, 9.4, 6.9, 5.3, 4.6, 4.5, 3.9, 3.7, 3.3], "healthy"),
        ([4.0, 3.8, 3.5, 700.0, 30.0, 4.4, 4.1, 4.0, 3.9, 4.0, 3.9, 3.8], "unclear"),
        ([4.0, 3.8, 3.5, 700.0, 30.0, 3.4, 3.1, 3.0, 2.9, 2.8, 2.6, 2.5], "healthy"),
    ],
)
def test_a_sparse_log_shows_such_a_blow_up_too(counter, losses, verdict):
    text = "".join(f"{counter.format(n=n)} loss {x}\n" for n, x in enumerate(losses, 1))
    assert outcome(text)[0] == verdict


@pytest.mark.parametrize(("gain", "verdict"), [(0, "unclear"), (6, "healthy")])
def test_a_loss_that_comes_down_from_a_blow_up_needs_the_accuracy_to_rise(gain, verdict):
    losses = [4e6, 700, 170, 30, 3.0, 2.7, 2.9, 2.6, 2.8, 2.7]
    log = "".join(
        f"epoch {n} loss {loss} acc {13.5 + n % 2 + gain * n}\n" for n, loss in enumerate(losses, 1)
    )
    assert read(log).diagnosis.verdict == verdict


@pytest.mark.parametrize(("level", "verdict"), [(math.log(64), "unclear"), (4.1, "healthy")])
def test_a_contrastive_loss_that_sits_at_the_logarithm_of_the_batch_size(level, verdict):
    losses = [4.4, 4.3, 4.2, *(level + 0.0005 * (-1) ** n for n in range(8))]
    log = "".join(f"step {10 * n} loss {loss}\n" for n, loss in enumerate(losses))
    assert read(log).diagnosis.verdict == verdict


@pytest.mark.parametrize(("accuracy", "verdict"), [(0.1, "unclear"), (0.7, "healthy")])
def test_a_noisy_loss_that_is_worse_than_a_guess(accuracy, verdict):
    losses = [5.8, 5.05, 4.97, 4.58, 5.25, 4.4, 5.25, 4.67, 4.99, 5.42]
    rows = enumerate(losses, 1)
    log = "".join(f"epoch {n} loss {x} acc {accuracy + n % 3 / 200}\n" for n, x in rows)
    assert read(log).diagnosis.verdict == verdict


@pytest.mark.parametrize(("first", "verdict"), [(1e17, "unclear"), (900, "healthy")])
def test_a_first_loss_that_only_a_blow_up_explains(first, verdict):
    log = "".join(f"epoch {n} loss {1 + first ** (1 - n / 6)}\n" for n in range(10))
    assert read(log).diagnosis.verdict == verdict
