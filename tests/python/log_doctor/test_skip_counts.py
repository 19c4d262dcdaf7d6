"""A number beside "skipped" may be a flag or a running total."""

import random

import pytest

from support.logs.reading import outcome, read

FORMS = {
    "line": "step {n} loss {loss} {more}skipped={count}\n",
    "bar": 2 * "5%|##| {n}/600 [00:01<00:02, 9.1it/s, loss={loss}, {more}skipped={count}]\r",
    "json": '{{"step": {n}, "loss": {loss}, "skipped": {count}}}\n',
}
RUNS = {
    "one": ({40}, "healthy"),
    "the first": ({1}, "healthy"),
    "a few": ({40, 60, 83, 290, 350, 555, 556}, "healthy"),
    "a fifth": (set(range(105, 601, 5)), "skipping"),
    "all": (set(range(301, 601)), "collapse"),
}


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("run", RUNS)
def test_a_running_total(run, form, every):
    (skips, verdict), rng, lines = RUNS[run], random.Random(0), []
    for n in range(every, 601, every):
        count = sum(step <= n for step in skips)
        loss = round((0.3 + 2 * 0.99 ** (n - count)) * rng.uniform(0.9, 1.1), 4)
        lines.append(FORMS[form].format(n=n, loss=loss, count=count, more=""))
    found, step = outcome("".join(lines))
    assert found == verdict
    assert step is None if verdict == "healthy" else abs(step - min(skips)) <= every


def level_log(more):
    return "".join(
        FORMS["line"].format(n=n, loss=2 + 0.01 * (n % 3), more=more(n), count=int(n > 20))
        for n in range(1, 70)
    )


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        (lambda n: f"grad_norm {'inf' if n > 20 else 1.5} ", ("collapse", 21)),
        (lambda n: f"loss_scale {2 ** max(0, min(16, 36 - n))} ", ("collapse", 21)),
        (lambda n: "grad_norm 1.5 ", ("healthy", None)),
        (lambda n: f"loss_scale {1024 if n > 20 else 2048} ", ("healthy", None)),
        (lambda n: "", ("unclear", 21)),
    ],
)
def test_the_rest_of_the_line_says_what_a_lasting_one_means(more, expected):
    assert outcome(level_log(more)) == expected


@pytest.mark.parametrize(("flag", "verdict"), [("true", "collapse"), ("1", "unclear")])
def test_a_word_in_a_table_is_always_a_flag(flag, verdict):
    rows = (f"{n},{2 + 0.01 * (n % 3)},{flag if n > 20 else 0}\n" for n in range(1, 70))
    assert outcome("step,loss,skipped\n" + "".join(rows)) == (verdict, 21)


@pytest.mark.parametrize("name", ["AMP scale:", "loss_scale"])
@pytest.mark.parametrize("digits", [".0f", ".1f", ".4f", "g", "power"])
def test_a_scale_that_halves_at_each_step_has_collapsed_however_it_is_printed(name, digits):
    def scale(n):
        power = min(16, 21 - n)
        return f"2^{power}" if digits == "power" else format(2.0**power, digits)

    log = "".join(f"Step {n} | Loss {1 + n % 3 / 99} | {name} {scale(n)}\n" for n in range(1, 45))
    assert outcome(log) == ("collapse", 6)


@pytest.mark.parametrize(
    "words",
    ["({:.1%} of steps skipped)", "skip_rate={:.3f}", "skipped: {:.0%}", "overflow ratio {}"],
)
@pytest.mark.parametrize(("share", "verdict"), [(0.59, "unclear"), (0.012, "healthy")])
def test_a_large_share_of_skips_is_no_health(words, share, verdict):
    log = "".join(f"Epoch {n}: loss {1 + 2 / n} {words.format(share)}\n" for n in range(1, 12))
    assert outcome(log)[0] == verdict


@pytest.mark.parametrize(
    "words",
    [
        "nan_batches={count}",
        "optimizer_step_was_skipped={flag}",
        "Scale factor: {scale}",
        "ls {scale}",
        "scaler.get_scale()={scale}",
        "overflow is {flag}",
        "found_inf={flag:d}",
    ],
)
def test_other_names_for_skips(words):
    def line(n):
        count = max(0, n - 20)
        shown = words.format(count=count, flag=count > 0, scale=2.0 ** (16 - count))
        return f"step {n} loss {1 + 2 / n} {shown}\n"

    assert outcome("".join(map(line, range(1, 70)))) == ("collapse", 21)


@pytest.mark.parametrize(
    "words", ["NaN loss detected, skipping batch {}", "batch {}: loss is nan, skipping"]
)
def test_a_skipped_batch_may_count_under_another_name_than_the_steps(words):
    lines = (
        words.format(n) if n > 50 and n % 3 == 0 else f"step {n} loss {1 + 2 / n}"
        for n in range(1, 201)
    )
    assert outcome("\n".join(lines)) == ("skipping", 51)


def halving_log(words, floor=0.0, every=1):
    def line(n):
        scale = max(2.0 ** (16 - max(0, n - 20)), floor)
        return f"step {n} loss {1 + n % 7 / 99} " + words.format(scale=scale, flag=n > 20) + "\n"

    return "".join(map(line, range(every, 70, every)))


def test_a_flag_on_every_fourth_step_does_not_hide_the_skips_between():
    assert outcome(halving_log("overflow={flag} loss_scale={scale}", every=4)) == ("collapse", 21)


def test_a_scale_that_falls_to_its_floor_and_stays_has_collapsed_unless_a_norm_shows_updates():
    assert outcome(halving_log("loss_scale={scale}", floor=1.0)) == ("collapse", 21)
    later = "".join(f"step {n} loss {60 / n} loss_scale=1 grad_norm=0.{n}\n" for n in range(70, 99))
    assert outcome(halving_log("loss_scale={scale}", floor=1.0) + later) == ("healthy", None)


@pytest.mark.parametrize(
    "words", ["gs={scale}", "\nscale changed to {scale}", "\n{{'scale': {scale}}}"]
)
@pytest.mark.parametrize("floor", [0.0, 1.0])
def test_a_value_that_halves_to_the_bottom_is_no_health_by_any_name(words, floor):
    assert outcome(halving_log(words, floor))[0] != "healthy"
    assert outcome(halving_log(words, floor=4096.0)) == ("healthy", None)


def test_a_size_may_be_a_power_of_two_and_end_at_one():
    sizes = [1024] * 30 + [1] * 5
    log = "".join(f"step {n} loss {1 + 2 / n} bsz {size}\n" for n, size in enumerate(sizes, 1))
    assert outcome(log) == ("healthy", None)


def test_a_loss_scale_is_lowered_only_for_a_skip():
    lines = "".join(f"Reducing loss scale to {2.0**power}\n" for power in range(14, -9, -1))
    assert outcome(halving_log("") + lines)[0] == "collapse"


def test_a_loss_scale_is_no_part_of_a_guessed_loss():
    log = "".join(f"{n} fit={1 + 2 / n:.4f} ls=65536.0\n" for n in range(1, 200))
    assert outcome(log) == ("healthy", None)


@pytest.mark.parametrize("words", ["stepped={ok}", "grad_ok={ok:d}", "inf={bad}"])
def test_steps_that_are_no_longer_applied_leave_a_doubt_and_accumulation_none(words):
    def log(is_applied):
        flags = (words.format(ok=is_applied(n), bad=not is_applied(n)) for n in range(1, 80))
        return "".join(f"step {n} loss {1 + 2 / n} {flag}\n" for n, flag in enumerate(flags, 1))

    assert outcome(log(lambda n: n < 70))[0] == "unclear"
    assert outcome(log(lambda n: n % 8 == 0)) == ("healthy", None)


def test_a_scale_may_be_logged_as_its_logarithm():
    log = "".join(f"step {n} loss 2.{n % 3} log2_scale {min(16, 36 - n)}\n" for n in range(1, 70))
    assert outcome(log) == ("collapse", 21)


def test_a_scale_may_settle_at_one_while_the_loss_falls():
    scales = [65536.0] + [1.0] * 29
    lines = (f"step {50 * n} loss {900 * 0.9**n:.2f} scale {x}\n" for n, x in enumerate(scales))
    assert outcome("".join(lines)) == ("healthy", None)


def test_a_collapse_in_a_log_of_epochs_is_dated_in_epochs():
    scales = [32768.0, 16384.0, 16384.0, 2.0**-86, 0.0, 0.0]
    log = "".join(
        f"epoch {n} loss {1 + 1 / (n + 1)} loss_scale {x}\n" for n, x in enumerate(scales, 1)
    )
    diagnosis = read(log).diagnosis
    assert (diagnosis.verdict, diagnosis.first_bad_step) == ("collapse", 4)
    assert "At least 101 steps" in diagnosis.evidence  # a hundred halvings, and one more to 0


def test_a_scale_that_is_named_amp():
    log = "".join(
        f"step {n} loss {2.0 if n < 9 else 'nan'} amp={2.0 ** min(16, 24 - n)}\n"
        for n in range(1, 30)
    )
    assert outcome(log) == ("collapse", 9)
