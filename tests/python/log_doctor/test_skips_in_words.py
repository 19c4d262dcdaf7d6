"""Skips that a loop announces in its own words, and other uses of those words."""

import random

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
        "inf grads at iteration {n}, optimizer.step() was not run",
        "step {n}: overflow, update dropped",
        "iter {n} | inf grads | skip",
        "step {n} loss {loss} SKIP",
        'step={n} msg="step skipped"',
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
        "skipped 7 long sentences",
        "skipping 2 sequences (token overflow)",
        "skipping optimizer step (accumulating gradients)",
        "NaN check passed, nothing to skip",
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
    assert "At least 151 steps were skipped in a row" in diagnosis.evidence


COUNTS = [
    "step {n} loss {loss} skipped={total}",
    "step {n} loss {loss} skips {new}",
    "step {n} | loss {loss} | loss scale 1024 | skipped so far: {total}",
    "step {n} loss {loss} grad_norm 1.1 overflows={total}",
    "step {n} loss {loss} skipped_total={total}",
    "step {n} loss {loss} overflow_steps {total}",
    "step {n} loss {loss} skipped {new}/50 updates",
    "step {n} loss {loss}, {total} steps skipped",
    "step {n} loss {loss} skipped {total}/{n}",
    "Epoch {epoch}: loss {loss}, {new} of 50 updates skipped, loss scale 1024",
]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("line", COUNTS)
@pytest.mark.parametrize(("share", "verdict"), [(0.002, "healthy"), (0.3, "skipping")])
def test_a_count_of_skips_is_told_from_a_running_total(share, verdict, line, seed):
    rng = random.Random(seed)
    counts = [4, 0, 0] + [sum(rng.random() < share for _ in range(50)) for _ in range(27)]
    findings = read(
        "".join(
            line.format(n=50 * n, epoch=n, loss=1 + 2 / n, new=new, total=sum(counts[:n])) + "\n"
            for n, new in enumerate(counts, 1)
        )
    )
    assert findings.diagnosis.verdict == verdict
    assert column(findings, "skipped") == counts


def test_a_count_of_skips_does_not_hide_the_nan_beside_it():
    log = "".join(f"Epoch {n}: loss {2 / n}, 0 of 50 updates skipped\n" for n in range(1, 9))
    assert outcome(log + "Epoch 9: loss nan, 50 of 50 updates skipped\n")[0] != "healthy"


def test_a_counter_shows_skipping_in_a_log_with_no_loss():
    log = "".join(f"step {10 * n} loss_scale 1024 skipped_steps={3 * n}\n" for n in range(1, 60))
    assert outcome(log)[0] == "skipping"


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [([0] * 20 + [4] + [10] * 9, "collapse"), ([n // 9 for n in range(99)], "healthy")],
)
def test_a_count_that_stays_at_the_length_of_the_interval(counts, verdict):
    rows = enumerate(counts, 1)
    log = "".join(f"step {10 * n} loss {1 + 2 / n} skips {count}\n" for n, count in rows)
    assert outcome(log)[0] == verdict


@pytest.mark.parametrize(
    ("skipped", "verdict"), [({3, 4}, "healthy"), ({2, 3, 7, 8}, "unclear"), ({2, 7}, "healthy")]
)
def test_a_paste_in_which_many_steps_are_skipped_shows_no_health(skipped, verdict):
    log = "".join(
        f"step {500 + n} loss {2 - n / 99} loss_scale 4096 overflow={n in skipped}\n"
        for n in range(10)
    )
    assert outcome(log)[0] == verdict


@pytest.mark.parametrize(
    "words",
    [
        "step {n}: overflow, loss scale lowered to {scale}",
        "step {n}: inf in gradients, scale {old} -> {scale}, step skipped",
        "step {n}: found NaN, halving the scale; the scale is now {scale}",
        "Found NaN, decreased lg_loss_scale to {power}",
    ],
)
def test_a_scale_that_is_lowered_for_a_cause_is_one_skip(words):
    lines = [
        words.format(n=n, power=power, old=2.0 ** (power + 1), scale=2.0**power)
        for n, power in enumerate(range(10, -4, -1), 101)
    ]
    findings = read(START + "\n".join(lines) + "\n")
    assert (findings.diagnosis.verdict, findings.diagnosis.first_bad_step) == ("collapse", 101)
    assert sum(filter(None, column(findings, "skipped"))) == len(lines)
    assert column(findings, "loss_scale")[-1] == 2.0**-3


def test_a_scale_that_is_lowered_for_no_cause_is_no_skip():
    assert outcome(ending_in("step {n} loss {loss}, reducing the image scale")) == ("healthy", None)


@pytest.mark.parametrize(("every", "verdict"), [(1, "unclear"), (40, "healthy")])
def test_lines_about_overflows_that_are_not_understood_leave_a_doubt(every, verdict):
    findings = read(
        "".join(
            f"step {n} loss {3 - n / 200}\n"
            + "the optimizer sat out an overflow\n" * (n % every == 0)
            for n in range(1, 101)
        )
    )
    assert findings.diagnosis.verdict == verdict
    assert any("sat out an overflow" in note for note in findings.notes)


@pytest.mark.parametrize(
    "words", ["overflow check: none", "grad scaler: 0 skips", "skipped a file"]
)
def test_lines_that_tell_of_no_skip_leave_none(words):
    log = "".join(f"step {n} loss {3 - n / 200}\n{words}\n" for n in range(1, 101))
    assert outcome(log) == ("healthy", None)


@pytest.mark.parametrize("trouble", ["loss=0.7 grad_norm=nan", "loss=nan"])
@pytest.mark.parametrize("start", [1, 139, 5000])
def test_a_paste_that_opens_in_a_collapse_is_dated_by_its_first_line(start, trouble):
    log = "".join(f"step {start + n} {trouble} loss_scale={2.0 ** (7 - n)}\n" for n in range(12))
    assert outcome(log) == ("collapse", start)


@pytest.mark.parametrize(("last", "expected"), [(300, ("skipping", 12)), (60, ("healthy", None))])
def test_skips_that_outlast_the_start_are_dated_by_the_first(last, expected):
    log = "".join(
        f"step {n} loss {1 + 9 / n} loss_scale 4096 overflow={10 < n <= last and n % 4 == 0}\n"
        for n in range(1, 301)
    )
    assert outcome(log) == expected


@pytest.mark.parametrize(("interval", "verdict"), [(10, "unclear"), (100, "healthy")])
def test_a_paste_with_a_few_bursts_of_skips_in_a_tenth_of_its_steps(interval, verdict):
    log = "".join(
        f"step {1000 + interval * n} loss {2 - n / 99} loss_scale 4096 skipped_steps={2 * n}\n"
        for n in range(4)
    )
    assert outcome(log)[0] == verdict


def with_messages(words, steps):
    return "".join(
        f"{words.format(n=n)}\n" * (n in steps) + f"step {n} loss {3 - n / 200}\n" * (n % 10 == 0)
        for n in range(1, 401)
    )


@pytest.mark.parametrize(
    "words",
    [
        "iter {n}: inf/nan in grads, scale 65536 -> 32768",
        "step {n}: scale 1.04858e+06 -> 524288",
        "[amp] step {n}, loss scale 512 => 256",
        "step {n} GradScaler: 128.0 \u2192 64.0",
        "step {n}: AMP backoff 524288 => 262144",
        "step {n} scaler backoff from 65536 to 32768",
    ],
)
def test_a_loss_scale_that_is_shown_to_fall_is_a_skip(words):
    findings = read(with_messages(words, range(101, 401, 4)))
    assert findings.diagnosis.verdict == "skipping"
    assert sum(filter(None, column(findings, "skipped"))) == 75
    assert outcome(with_messages(words, (150, 300))) == ("healthy", None)


def test_an_unnamed_scale_is_followed_below_the_size_that_gave_it_away():
    falls = (f"step {113 - n}: scale {2.0**n} -> {2.0 ** (n - 1)}\n" for n in range(12, -3, -1))
    findings = read(START + "".join(falls))
    assert (findings.diagnosis.verdict, findings.diagnosis.first_bad_step) == ("collapse", 101)
    assert column(findings, "loss_scale")[-1] == 2.0**-3


@pytest.mark.parametrize(
    "words",
    [
        "step {n}: gradients are not finite",
        "WARNING: NaN in gradients at step {n}",
        "Inf in gradients",
        "loss is not finite, ignoring this batch",
        "bad grads at step {n}; retrying",
        "step {n}: optimizer step not taken",
        "step {n}: no update (inf grads)",
        "Detected non-finite total norm",
        "step {n}: halved the scale",
        "Step {n} rejected",
        "speechbrain.core - Patience not yet exhausted.",
    ],
)
def test_a_trouble_in_any_words_leaves_a_doubt_while_it_is_frequent(words):
    assert outcome(with_messages(words, range(1, 401, 4)))[0] == "unclear"
    assert outcome(with_messages(words, range(1, 401, 60)))[0] == "healthy"
    assert outcome(with_messages(words, range(1, 41)))[0] == "healthy"


def test_a_trouble_in_a_fifth_of_the_steps_counts_where_each_step_has_a_line():
    lines = (
        "Inf in gradients\n" * (n % 5 == 0) + f"step {n} loss {3 - n / 200}\n"
        for n in range(1, 201)
    )
    assert outcome("".join(lines))[0] == "unclear"


@pytest.mark.parametrize(
    "words",
    [
        "step {n}: scale 32768 -> 65536",
        "lr scale 1.0 -> 0.5",
        "image scale 512 -> 256",
        "step {n}: no inf/nan in grads",
        "step {n}: NaN gradients not detected",
        "step {n}: checking grads for nan... ok",
        "step {n}: has nan in grads: False",
        "step {n}: grad clip inf",
        "step {n} rewards/rejected -0.5 rewards/chosen 0.4",
        "dropout 0.1 scale 0.7",
        "step {n}: val loss 0.5 miou nan",
        "WARNING:root:NaN or Inf found in input tensor.",
    ],
)
def test_the_same_words_without_the_trouble_leave_none(words):
    assert outcome(with_messages(words, range(1, 400, 4))) == ("healthy", None)


def test_a_header_with_a_column_of_overflows_is_no_unread_message():
    rows = "".join(f"{n},{3 - n / 200},0\n" for n in range(1, 30))
    assert not any(
        "may tell of skips" in note for note in read("step,loss,overflow\n" + rows).notes
    )


@pytest.mark.parametrize("digits", [2, 4])
def test_a_rounded_scale_is_followed_as_it_wanders(digits):
    scales = [2.0**n for n in (4, 3, 2, 1, 0, -1, -2, -3, -4, -4, -5, -5, -4, -5, -5)]
    log = "".join(
        f"step {10 * n} loss {3 - n / 20} scale: {scale:.{digits}f}\n"
        for n, scale in enumerate(scales, 1)
    )
    assert column(read(log), "loss_scale") == scales
