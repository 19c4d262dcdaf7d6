"""Skips that a loop announces in its own words, and other uses of those words."""

import pytest

from support.logs.reading import column, outcome, read

START = "".join(f"step {n} loss {3 - n / 200}\n" for n in range(1, 101))


@pytest.mark.parametrize(
    "words",
    [
        "WARNING: The grad norm is nan. Skipping updating the model.",
        "Non-finite gradients, step skipped",
        "loss is nan, skipping this batch",
        "grad norm is inf. Do not update model.",
    ],
)
def test_a_skip_may_be_announced_in_words(words):
    def log(skips):
        return "".join(f"{words}\n" * skips + f"step {10 * n} loss 2.0\n" for n in range(1, 12))

    assert outcome(log(3))[0] == "skipping"
    assert outcome(log(0) + f"{words}\nstep 200 loss 2.0\n") == ("healthy", None)


def test_a_scale_that_is_said_to_decrease_is_a_skip():
    words = "Found inf or nan, current scale is: {0}, decrease to: {0}*0.5\n"
    log = "step 500 loss 2.0\n" + "".join(words.format(2.0**n) for n in range(10, -3, -1))
    assert outcome(log) == ("collapse", 501)


def ending_in(line):
    return START + "".join(f"{line.format(n=n, loss=3 - n / 200)}\n" for n in range(101, 161))


@pytest.mark.parametrize(
    "line",
    [
        "step {n}: skipped (overflow)",
        "step {n}: skipped",
        "step {n} skipped: NaN gradients",
        "[step {n}] skipped because the gradients are not finite",
        "GradScaler skipped step {n}",
        "iter {n} | inf grads | skip",
        "step {n} loss {loss} skipped=True",
        "step {n} loss {loss} found_inf: true",
        "{{'step': {n}, 'loss': {loss}, 'overflow': True}}",
    ],
)
def test_a_run_whose_every_step_is_said_to_be_skipped_has_collapsed(line):
    assert outcome(ending_in(line)) == ("collapse", 101)


@pytest.mark.parametrize(
    "words",
    [
        "skipped=False",
        "overflow: False, clipped: True",
        "skip_connections=True",
        "grad norm 1.2 (not skipped)",
        "grad norm 1.2, 0 skipped",
        "grad norm 1.2 skip-gram",
        "skipped evaluation",
        "skipped 2 samples with NaN labels",
        "checkpoint skipped",
    ],
)
def test_other_uses_of_the_word_are_no_skips(words):
    findings = read(ending_in(f"step {{n}} loss {{loss}} {words}"))
    assert (findings.diagnosis.verdict, findings.record_count) == ("healthy", 160)
    assert not any(column(findings, "skipped"))


@pytest.mark.parametrize("spelling", ["g", ".2e", ""])
def test_a_scale_is_followed_down_however_it_is_rounded(spelling):
    scales = [2.0**n for n in range(10, -140, -1)] + [0.0] * 50
    log = START.replace("\n", " norm 1.5 scale 2048\n") + "".join(
        f"step {n} loss nan norm nan scale {format(x, spelling if x < 0.002 else '')}\n"
        for n, x in enumerate(scales, 101)
    )
    diagnosis = read(log).diagnosis
    assert (diagnosis.verdict, diagnosis.first_bad_step) == ("collapse", 101)
    assert "At least 150 steps were skipped in a row" in diagnosis.evidence
