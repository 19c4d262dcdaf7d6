"""Logs that break no rule, and still do not show a healthy run."""

import random

import pytest

from support.logs.reading import outcome, read

WARNING = "WARNING:root:NaN or Inf found in input tensor.\n"


def steps(losses, between="", start=1):
    return "".join(f"{between}iter {n} loss {loss}\n" for n, loss in enumerate(losses, start))


@pytest.mark.parametrize(
    "end",
    [
        WARNING * 40,
        "ValueError: Input contains NaN.\n",
        "NaN detected in the logits\n",
        "ValueError: matrix contains invalid numeric entries\n",
        "Validation loss: nan\n",
        "Validation loss: inf\n",
        "Exiting due to exception: Loss exploded\n",
    ],
)
def test_good_steps_followed_only_by_word_of_a_nan_are_unclear(end):
    diagnosis = read(steps([2.3, 2.2, 2.1]) + end).diagnosis
    assert diagnosis.verdict == "unclear"
    assert diagnosis.evidence.startswith("Line 4 reports a NaN")


def test_word_of_a_nan_alone_is_not_refused():
    assert outcome(WARNING) == ("unclear", None)


def test_nans_that_the_run_has_trained_on_after_are_no_alarm():
    usual = steps([2.3, 2.2, 2.1], between=WARNING * 2)
    assert outcome(usual + WARNING * 2) == ("healthy", None)
    assert outcome(usual + WARNING * 20) == ("unclear", None)


@pytest.mark.parametrize(
    "end", ["| bicycle | nan | nan |\n", "Pseudo dice [0.8, nan]\n", "  if loss is nan:\n"]
)
def test_a_nan_among_metrics_or_in_quoted_code_is_no_alarm(end):
    assert outcome(steps([2.3, 2.2, 2.1]) + end) == ("healthy", None)


@pytest.mark.parametrize(
    "end",
    [
        "Validation loss decreased (inf --> 2.4)\n",
        "val_loss improved from inf to 2.4\n",
        "val_loss: 2.4, best val_loss: inf\n",
    ],
)
def test_the_infinity_that_a_best_loss_starts_from_is_no_alarm(end):
    assert outcome(steps([2.3, 2.2, 2.1]) + end) == ("healthy", None)


def test_keras_may_stop_at_a_nan_in_words():
    assert outcome(steps([2.3, 2.2]) + "Batch 3: Invalid loss, terminating training\n") == (
        "nan-loss",
        3,
    )


def test_a_short_run_that_ends_far_worse_than_it_began_is_not_healthy():
    losses = [1.2, 1.1, 2.9, 5.5, 4.7, 4.1, 4.2, 3.9]
    assert outcome(steps(losses)) in [("unclear", 3), ("diverged", 3)]
    assert outcome(steps([*losses, 1.1, 1.0, 1.05, 0.9])) == ("healthy", None)


def excerpts(spread, rise=1.0):
    """Ten losses from mid-run, of which the last three are `rise` times higher."""
    rng = random.Random(0)
    for _ in range(200):
        losses = [2 * rng.lognormvariate(0, spread) * (rise if n >= 7 else 1) for n in range(10)]
        yield outcome(steps((f"{loss:.4f}" for loss in losses), start=901))


@pytest.mark.parametrize("spread", [0.02, 0.2, 0.5])
def test_noise_seldom_passes_for_trouble(spread):
    verdicts = [verdict for verdict, _ in excerpts(spread)]
    assert verdicts.count("healthy") >= 194
    assert "diverged" not in verdicts


@pytest.mark.parametrize(("spread", "rise"), [(0.02, 2), (0.1, 4), (0.3, 100)])
def test_a_rise_beyond_the_noise_is_not_healthy(spread, rise):
    verdicts, first_bad_steps = zip(*excerpts(spread, rise), strict=True)
    assert set(verdicts) <= {"unclear", "diverged"}
    assert first_bad_steps.count(908) >= 196


def test_too_few_losses_to_show_their_noise_do_not_excuse_a_leap():
    assert outcome(steps([0.2, 4.0])) == ("unclear", 2)


def test_a_huge_norm_is_not_healthy_though_it_falls():
    assert (
        outcome("iter 1 loss 9.0 grad_norm 4e12\niter 2 loss 8.0 grad_norm 3e10\n")[0] == "unclear"
    )


@pytest.mark.parametrize(("last", "verdict"), [(90.5, "unclear"), (0.5, "healthy")])
def test_an_unfinished_last_line_or_bar_may_show_a_leap(last, verdict):
    log = "".join(f"iter {n} loss_box: 0.{n}, loss_obj: 1.0, loss: 1.{n}\n" for n in (1, 2, 3))
    assert outcome(f"{log}iter 4 loss_box: {last}, loss_o\n")[0] == verdict
    log = "".join(f"Epoch {n}/9\n50/50 [======] - 5s - loss: 0.{9 - n}\n" for n in (1, 2, 3))
    assert outcome(f"{log}Epoch 4/9\n 7/50 [=>....] - ETA: 4s - loss: {last}\n")[0] == verdict


def test_a_total_that_stays_nan_beside_finite_losses_is_not_outlived():
    log = steps([2.3, 2.2, 2.4, 2.1, 2.2]).replace("\n", "\nepoch 4 total loss nan\n")
    assert outcome(log)[0] == "nan-loss"


def test_a_low_scale_on_a_line_of_its_own_counts_once_training_has_begun():
    scale, log = "lr: 0.01, grad_scale: 0.001\n", steps([2.3, 2.2], start=900)
    assert outcome(scale + log) == ("healthy", None)
    assert outcome(log + scale)[0] != "healthy"


def test_a_large_first_loss_does_not_hide_a_later_rise():
    assert outcome(steps([5400, 300, 40, 12, 11, 10.5, 10.2, 10.1, 900, 950, 990])) == (
        "diverged",
        9,
    )


def test_a_first_line_that_divides_one_batch_by_an_interval_is_no_level():
    log = "".join(f"iter {100 * n} loss {x}\n" for n, x in enumerate([0.023, 2.2, 1.9, 1.7, 1.6]))
    assert outcome(log) == ("healthy", None)


def test_a_verdict_on_the_ending_quotes_its_lines():
    findings = read(steps([3.1, 3.0, 3.05, 3.02, 9.5], start=901))
    assert findings.diagnosis.verdict == "unclear"
    assert [quote.line for quote in findings.quotes] == [4, 5]


@pytest.mark.parametrize("other", ["val_loss", "loss_box", "entropy"])
def test_another_series_that_turns_to_nan_and_stays_so_is_not_healthy(other):
    def log(*values):
        return "".join(f"step {n} loss 2.{9 - n} {other} {x}\n" for n, x in enumerate(values))

    assert outcome(log(0.5, 0.4, "nan", "nan", "nan")) == ("unclear", None)
    assert outcome(log(0.5, "nan", "nan", "nan", 0.4)) == ("healthy", None)


def test_a_metric_that_has_no_value_yet_is_no_alarm():
    log = "".join(f"step {n} loss 2.{9 - n} mean_reward nan\n" for n in range(5))
    assert outcome(log) == ("healthy", None)


def test_nans_of_unknown_names_are_not_refused():
    assert outcome("Region 82 Avg IOU: nan, Class: nan, count: 2\n" * 3) == ("unclear", None)


def test_a_run_that_ends_in_skips_at_a_low_scale_is_not_healthy():
    def skips(*scales):
        words = (
            "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: {}, reducing to {}"
        )
        return "".join(words.format(2 * scale, scale) + "\n" for scale in scales)

    log = steps([2.3, 2.2, 2.1], start=400)
    assert outcome(log + skips(16, 8, 4))[0] == "unclear"
    assert outcome(log + skips(16, 8, 4) + steps([2.1, 2.0], start=500)) == ("healthy", None)
    assert outcome(log + skips(16384, 8192, 4096)) == ("healthy", None)


@pytest.mark.parametrize(
    ("name", "scales", "is_healthy"),
    [
        ("grad_scale", [4, 2, 0, 0], False),
        ("Fp16 Grad Scale", [0], False),
        ("loss_scale", [0, 0, 0, 0], True),  # as bf16 runs print it
    ],
)
def test_a_scale_printed_as_zero_has_collapsed_if_there_is_a_scaler(name, scales, is_healthy):
    log = "".join(f"step {900 + 100 * n} loss 3.{n}, {name}: {s}\n" for n, s in enumerate(scales))
    assert outcome(log)[0] in (["healthy"] if is_healthy else ["low-scale", "collapse"])


@pytest.mark.parametrize("norm", ["", " grad norm: nan |"])
def test_a_megatron_excerpt_may_begin_after_its_loss_has_vanished(norm):
    line = (
        f" iteration 70/ 900 | elapsed time per iteration (ms): 9.1 | loss scale: 1.0 |{norm}"
        " number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )
    assert outcome(line) == ("nan-loss", 70)


def test_nans_with_no_name_are_not_refused():
    assert outcome("100 (0m 5s) 2.5 a\n200 (0m 9s) nan b\n300 (0m 14s) nan c\n") == (
        "nan-loss",
        200,
    )


def test_a_larger_spike_needs_more_ordinary_losses_after_it():
    assert outcome(steps([0.07, 0.08, 0.09, 7e11, 0.06, 0.08, 0.05])) == ("unclear", 4)
    assert outcome(steps([0.07, 0.08, 0.09, 7e11, *[0.06, 0.08] * 7])) == ("healthy", None)
    assert outcome(steps([4e12, 7e11, 0.09, 0.08, 0.06, 0.08, 0.05])) == ("healthy", None)


def test_a_loss_that_is_frozen_without_having_fallen_is_not_healthy():
    assert outcome(steps([27.63102] * 4, start=900)) == ("unclear", 900)
    assert outcome(steps([2.30712, 2.30191, 2.30944, 2.30944, 2.30944])) == ("unclear", 3)


def test_a_loss_may_repeat_once_converged_or_rounded_or_in_a_bar():
    assert outcome(steps([0.91234, 0.31234, *[0.21234] * 4])) == ("healthy", None)
    assert outcome(steps([2.31] * 4)) == ("healthy", None)
    bar = " {0}%|#| {0}/100 [00:01<00:09, 9.1it/s, loss=0.51234]\n"
    assert outcome("".join(map(bar.format, range(1, 5)))) == ("healthy", None)


@pytest.mark.parametrize(("loss", "verdict"), [(3e31, "diverged"), (4e8, "unclear")])
def test_an_excerpt_that_begins_after_the_blow_up_is_not_healthy(loss, verdict):
    assert outcome(steps([loss, 1.1 * loss, 0.9 * loss, loss], start=901)) == (verdict, 901)


def test_two_losses_of_which_the_second_is_far_higher_are_not_healthy():
    assert outcome(steps([6.1, 11.0], start=900)) == ("unclear", 901)
    assert outcome(steps([6.1, 6.9], start=900)) == ("healthy", None)


@pytest.mark.parametrize("names", [("d_loss", "g_loss"), ("Loss_D", "Loss_G"), ("errD", "errG")])
def test_a_discriminator_that_stays_at_zero_has_won(names):
    def log(*values):
        return "".join(
            f"step {n} {names[0]}: {x} {names[1]}: 9.{n}\n" for n, x in enumerate(values)
        )

    diagnosis = read(log(0.3, 0.0, 0.0, 0.2, 0.0001, 0.0, 0.0)).diagnosis
    assert diagnosis.verdict == "unclear"
    assert diagnosis.evidence.startswith("Line 5 reports a discriminator's loss of 0")
    assert outcome(log(0.3, 0.0, 0.0, 0.0, 0.2, 0.4, 0.0)) == ("healthy", None)


def test_skips_around_a_loss_are_in_a_row_if_the_bar_says_so():
    skip = "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: {}, reducing to {}\n"
    bar = " 50%|#####     | {}/1000 [10:00<10:00,  1.20s/it]"
    loss = "\n{'loss': 2.05, 'learning_rate': 0.0002, 'epoch': 0.5}\n"
    log = "".join(
        bar.format(step) + (loss + bar.format(step)) * (step == 500) + skip.format(2 * scale, scale)
        for step, scale in zip(range(498, 502), (32, 16, 8, 4), strict=True)
    )
    assert outcome(log) == ("unclear", 499)


@pytest.mark.parametrize(
    "line",
    [
        "step {n} loss[0] = {x}",
        "Epoch {n}: loss_train/test: {x}/9.5",
        "step {n} train/val loss {x}/9.5",
    ],
)
def test_an_index_or_a_validation_loss_beside_the_loss_is_not_taken_for_it(line):
    findings = read("".join(line.format(n=n, x=f"2.{9 - n}") + "\n" for n in (1, 2, 3)))
    assert [record.loss for record in findings.series] == [2.8, 2.7, 2.6]


def test_a_loss_that_is_frozen_from_epoch_to_epoch_is_not_taken_for_a_stale_bar():
    log = "".join(f"Epoch {n}/9\n50/50 [======] - 5s - loss: 7.6246\n" for n in range(1, 6))
    assert outcome(log) == ("unclear", 1)


@pytest.mark.parametrize("good", [[5.0], [5.5, 5.0], [5.5, 4.8, 5.4, 5.0]])
def test_a_run_that_blew_up_early_and_never_came_back_has_diverged(good):
    rng = random.Random(0)
    losses = [*good, 11.0, 17.0, 45.0, 20.0] + [round(rng.uniform(8, 14), 2) for _ in range(45)]
    assert outcome(steps(losses)) == ("diverged", len(good) + 1)
    assert outcome(steps([*losses, 6.1, 4.8, 4.4, 4.5])) == ("healthy", None)
    for end in range(len(good) + 2, len(losses)):
        assert outcome(steps(losses[:end]))[0] != "healthy"


def test_the_last_noisy_losses_are_in_doubt_if_they_have_doubled_and_top_all_others():
    losses = [1.0, 1.5, 0.7, 1.3, 0.6, 1.1, 0.8]
    assert outcome(steps([*losses, 2.2, 1.7, 2.5], start=901)) == ("unclear", 908)
    assert outcome(steps([*losses, 2.2, 0.9, 1.4], start=901)) == ("healthy", None)


def test_a_loss_most_of_whose_parts_stay_at_zero_is_unclear():
    def log(box, mask):
        line = "step {} box_loss: {} mask_loss: {} cls_loss: 0.{}\n"
        return "".join(line.format(n, box, mask, 50 - n) for n in range(1, 5))

    assert "most of whose parts are 0" in read(log(0, 0)).diagnosis.evidence
    assert outcome(log(0, 0)) == ("unclear", None)
    assert outcome(log(0.4, 0)) == ("healthy", None)


def test_a_vanishing_loss_is_healthy_only_if_the_log_shows_it_fall():
    assert outcome(steps([4e-14, 6e-14, 5e-14], start=901)) == ("unclear", 901)
    assert outcome(steps([1e-2, 1e-6, 1e-11, 6e-14, 5e-14])) == ("healthy", None)


@pytest.mark.parametrize("scale", ["", " loss_scale 4096"])
def test_a_log_of_every_tenth_step_is_a_sample_of_the_skips(scale):
    def log(spoiled):
        norms = ("inf" if n in spoiled else 1.5 for n in range(1, 61))
        return "".join(
            f"step {10 * n} loss 2 grad_norm {x}{scale}\n" for n, x in enumerate(norms, 1)
        )

    assert outcome(log(range(20, 60, 6))) == ("skipping", 200)
    assert outcome(log((20, 45))) == ("healthy", None)


@pytest.mark.parametrize(("scale", "verdict"), [(4.0, "unclear"), (4096.0, "healthy")])
def test_an_overflow_at_a_low_scale_needs_a_loss_beside_it(scale, verdict):
    line = f"Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to {scale}\n"
    assert outcome(line)[0] == verdict
    assert outcome(steps([2.3, 2.2]) + line + steps([2.1], start=3)) == ("healthy", None)


def test_a_megatron_line_that_is_cut_after_the_scale_still_lacks_its_loss():
    line = "iteration {}/ 900 | elapsed time per iteration (ms): 81.0 | {}loss scale: 1.0 | gr"
    whole = "ad norm: 0.5 | number of skipped iterations: 0 |\n"
    log = "".join(line.format(n, "lm loss: 2.1E+00 | ") + whole for n in (7, 8))
    assert outcome(log + line.format(9, "")) == ("nan-loss", 9)


SKIP = "The gradient is not finite, skipping the update\n"


def test_steps_that_each_have_a_skip_beside_them_show_no_update():
    assert outcome(steps([2.3, 2.2, 2.1], between=SKIP, start=700)) == ("unclear", 700)


def test_one_step_with_no_skip_beside_it_shows_an_update():
    assert outcome(SKIP * 3 + steps([2.3, 2.2, 2.1], start=700)) == ("healthy", None)
    sparse = "".join(f"{SKIP}iter {n}00 loss {3 - n / 10}\n" for n in (1, 2, 3))
    assert outcome(sparse) == ("healthy", None)


def test_a_scale_that_skips_its_way_to_nothing_went_bad_when_it_fell_below_one():
    rows = (f"{n},{'nan' if n % 3 == 0 else 0.4},{2.0 ** (4 - n // 3)}\n" for n in range(1, 181))
    assert outcome("step,loss,loss_scale\n" + "".join(rows)) == ("collapse", 16)


@pytest.mark.parametrize(
    ("header", "line"),
    [("", "epoch {} loss {} val_loss {}"), ("epoch,loss,val_loss\n", "{},{},{}")],
)
def test_a_validation_loss_may_overfit_but_not_blow_up(header, line):
    def log(*values):
        rows = (line.format(n, 2 - n / 5, value) + "\n" for n, value in enumerate(values))
        return header + "".join(rows)

    assert outcome(log(1.5, 1.4, 3.0, 9.0, 25.0)) == ("healthy", None)
    assert outcome(log(1.5, 1.4, 3e5, 1.3, 1.2)) == ("healthy", None)
    assert outcome(log(1.5, 1.4, 1.3, 8e4, 3e5)) == ("unclear", None)
    assert outcome(log(4e24, 3e24, 4e24)) == ("unclear", None)


@pytest.mark.parametrize(("name", "verdict"), [("reg_loss", "unclear"), ("loss/code", "healthy")])
def test_a_term_must_be_finite_but_a_kind_of_data_may_be_absent(name, verdict):
    assert outcome("".join(f"step {n} loss 2.{9 - n} {name} nan\n" for n in range(5)))[0] == verdict


@pytest.mark.parametrize(
    ("spoiled", "expected"),
    [({20}, ("unclear", 200)), ({9, 20}, ("healthy", None)), ({19}, ("healthy", None))],
)
def test_a_log_that_ends_in_its_first_nan_norm(spoiled, expected):
    log = "".join(
        f"step {10 * n} loss {1 + 2 / n} grad_norm {'nan' if n in spoiled else 1.1}\n"
        for n in range(1, 21)
    )
    assert outcome(log) == expected


def test_a_doubtful_rise_is_told_with_the_warning_that_follows_it():
    log = "".join(f"step {n} loss {170 if n == 10 else 1 + 1 / n}\n" for n in range(1, 11))
    diagnosis = read(log + "Warning: NaN found in the input\n").diagnosis
    assert (diagnosis.verdict, diagnosis.first_bad_step) == ("unclear", 10)
    assert "NaN found in the input" in diagnosis.evidence


@pytest.mark.parametrize("end", ["No NaN loss so far.\n", "Should I worry about NaN loss?\n"])
def test_a_denial_or_a_question_reports_no_nan(end):
    assert outcome(steps([2.3, 2.2, 2.1]) + end) == ("healthy", None)


@pytest.mark.parametrize(("norm", "verdict"), [(2**0.5, "unclear"), (0.99999994, "healthy")])
def test_a_norm_that_never_changes_is_stale_unless_it_was_clipped(norm, verdict):
    log = "".join(f"step {n} loss {1.9 + n % 3 / 50} grad_norm {norm}\n" for n in range(1, 30))
    assert outcome(log)[0] == verdict


@pytest.mark.parametrize(("later", "verdict"), [(0, "unclear"), (1.5, "healthy")])
def test_a_validation_loss_of_zero_is_no_recovery_from_a_blow_up(later, verdict):
    rows = "".join(f"{n},{1 + 2 / n},{3e20 if n == 3 else later}\n" for n in range(1, 12))
    assert outcome("epoch,train_loss,val_loss\n" + rows)[0] == verdict


@pytest.mark.parametrize(
    ("cells", "verdict"),
    [
        (["", "", "1.5"] * 3 + ["", "", "nan"], "unclear"),
        (["", "", "nan"] * 3, "unclear"),
        (["1.5"] * 8 + ["nan"], "unclear"),
        (["nan", "nan", "nan", "1.5"] * 2 + ["nan"] * 3, "healthy"),
        (["nan"] * 9, "healthy"),
    ],
)
def test_a_validation_loss_of_nan_is_told_from_a_gap_in_a_table(cells, verdict):
    rows = "".join(f"{n},{1 + 2 / n},{cell}\n" for n, cell in enumerate(cells, 1))
    assert outcome("step,train_loss,val_loss\n" + rows)[0] == verdict
