"""A number that is taken for the step must not cut a run into pieces that each look healthy."""

import random

import pytest

from support.logs.reading import column, outcome, read

BLOW_UP = [2.5, 2.4, 2.45, 2.3, 2.35, 2.3, 80.0, 85.0, 90.0, 88.0]


@pytest.mark.parametrize("seed", range(20))
def test_the_count_is_told_from_other_numbers_by_how_it_moves(seed):
    rng = random.Random(seed)
    first, stride, place = rng.randrange(1, 10**6), rng.choice([1, 20, 500]), rng.randrange(4)
    lines = []
    for n, loss in enumerate(BLOW_UP):
        numbers = [4711, rng.randrange(100, 10**4), 1_741_684_454 + 7 * n]
        numbers.insert(place, first + stride * n)
        lines.append(f"09:14:{3 * n:02} " + " ".join(f"[{x}]" for x in numbers) + f" loss {loss}\n")
    assert outcome("".join(lines)) == ("diverged", first + 6 * stride)


def test_the_last_lines_of_a_long_log_are_read_as_its_first_were():
    losses = [2.5] * 994 + BLOW_UP
    log = "".join(f"[{n:5}] loss {loss}\n" for n, loss in enumerate(losses))
    assert outcome(log) == ("diverged", 1000)


def test_ranks_that_take_turns_are_no_count():
    log = "".join(f"<{rank}> step {n} loss 2.{n}{rank}\n" for n in (7, 8) for rank in range(8))
    assert set(column(read(log), "step")) == {7, 8}


def test_a_count_of_right_answers_is_no_step():
    rng = random.Random(0)
    line = "Epoch: {}\nLoss: {} | Acc: 90.1% ({}/60000)\n"
    log = "".join(line.format(n, x, rng.randrange(60000)) for n, x in enumerate(BLOW_UP, 1))
    assert outcome(log) == ("diverged", 7)


def test_a_loop_over_other_batches_is_no_restart():
    line = "Epoch: {0}\n(391/391) Loss: {1}\n(100/100) Loss: 2.5\n"
    log = "".join(line.format(n, loss) for n, loss in enumerate(BLOW_UP, 1))
    assert outcome(log)[0] == "diverged"


def test_a_paste_may_begin_before_its_first_word_of_an_epoch():
    bar = "{}/100 [==>...] - ETA: 9s - loss: {}\n"
    log = "".join(bar.format(93 + n, loss) for n, loss in enumerate(BLOW_UP[:6])) + "Epoch 2/12\n"
    log += "".join(bar.format(n, loss) for n, loss in enumerate(BLOW_UP[6:], 1))
    assert outcome(log) == ("diverged", 101)


def test_a_step_that_keeps_going_back_shows_no_health():
    log = "".join(f"step {90 - 7 * n} loss {loss}\n" for n, loss in enumerate(BLOW_UP))
    assert outcome(log)[0] != "healthy"


def test_a_rounded_step_may_repeat_beside_another_count():
    log = "".join(f"step:{4 + n // 5}K ep:{40 * n} loss:{x}\n" for n, x in enumerate(BLOW_UP))
    assert outcome(log) == ("diverged", 5000)


def test_a_bar_that_gains_a_validation_loss_goes_on_with_its_run():
    bar = "Epoch {}: 9%|#| {}/6 [00:00<00:00, 9.5it/s, v_num=0, loss={}{}]\n"
    log = "".join(bar.format(0, n, loss, "") for n, loss in enumerate(BLOW_UP[:5], 1))
    log += "".join(bar.format(1, n, x, ", val_loss=2.0") for n, x in enumerate(BLOW_UP[6:], 1))
    assert outcome(log) == ("diverged", 7)


def test_a_grouped_step_is_seen_to_move():
    log = "".join(f"[{n}] iter: {20_000 + 100 * n:,} loss {x}\n" for n, x in enumerate(BLOW_UP))
    assert outcome(log) == ("diverged", 20_600)


def test_epochs_may_differ_in_length():
    log = "".join(f"Epoch {n} [10/{20 + 9 * n}] loss {x}\n" for n, x in enumerate(BLOW_UP, 1))
    findings = read(log)
    assert (findings.diagnosis.verdict, findings.record_count) == ("diverged", 10)


def test_a_count_that_is_taken_for_the_loss_is_no_divergence():
    log = "".join(f"loss number {n} came to {3 - n / 500}\n" for n in range(10, 600, 10))
    assert outcome(log) == ("unclear", None)


@pytest.mark.parametrize(("head", "row"), [("", "step {} loss {}"), ("step,loss\n", "{},{}")])
def test_a_number_that_is_cut_before_its_exponent_is_left_out(head, row):
    log = head + "\n".join(row.format(n, f"{5 / n:.3e}") for n in range(900, 1100, 10))
    for cut in range(1, 9):
        assert outcome(log[:-cut]) == ("healthy", None)
    assert "may be cut off" in " ".join(read(log[:-4]).notes)
    for last in ("4421.3", "5.211e+00", "5.211\n"):
        assert outcome(f"{log}\n{row.format(1100, last)}") == ("diverged", 1100)


def test_a_resumed_trainer_that_repeats_its_first_losses_keeps_its_steps():
    def attempt(losses):
        return "".join(
            f"\r{n // 2}%|#| {n}/200 [00:01<00:01, 9it/s]\n"
            f"{{'loss': {loss}, 'learning_rate': 0.001, 'epoch': {n / 100}}}\n"
            for n, loss in losses.items()
        )

    good = {n: 1 + 20 / n for n in range(10, 201, 10)}
    bad = {n: loss if n < 130 else "nan" for n, loss in good.items()}
    findings = read(attempt(bad) + attempt({n: x for n, x in good.items() if n > 100}))
    assert [run.diagnosis.verdict for run in findings.runs] == ["nan-loss", "healthy"]
    assert column(findings, "step") == list(good)


def test_a_step_that_restarts_with_each_epoch_goes_on_past_an_evaluation():
    def epoch(n):
        losses = ((k, 30 if n > 2 else 1 + 20 / (100 * n + k)) for k in range(10, 101, 10))
        steps = "".join(f"step {k}/100 - loss: {loss + k / 1000}\n" for k, loss in losses)
        return f"Epoch {n}/3\n{steps}Eval begin...\nstep 7/7 - loss: 1.{n}\n"

    assert outcome("".join(map(epoch, (1, 2, 3)))) == ("diverged", 210)


def test_two_lines_that_show_one_loss_keep_their_own_counts():
    log = "".join(
        f"B={50 * n} ppl={ppl}\nCheckpoint [{n}] Epoch={n // 2}\nCheckpoint [{n}] Train-ppl={ppl}\n"
        for n, ppl in enumerate([30, 20, 14, 11, 9, 8, "nan"], 1)
    )
    assert outcome(log) == ("nan-loss", 350)


def test_a_flag_that_changes_does_not_hide_the_line():
    log = "".join(f"{n} stopped={n == 7} loss={900 if n == 7 else 3 / n}\n" for n in range(1, 8))
    assert column(read(log), "step") == list(range(1, 8))
    assert outcome(log) == ("unclear", 7)


def test_a_loss_may_take_step_zero_from_the_line_above():
    log = "".join(f"--> GLOBAL_STEP: {25 * n}\n | > loss: {2 / (n + 1)}\n" for n in range(6))
    findings = read(log)
    assert column(findings, "step") == [0, 25, 50, 75, 100, 125]
    assert not findings.has_counted_steps


def test_a_count_of_validation_steps_does_not_make_the_loss_a_validation_loss():
    line = "Epoch: {0}/9 Train steps: 47 Val steps: 3 0.09s loss: {1} val_loss: 7.5\n"
    findings = read("".join(line.format(n, 2 / n) for n in range(1, 6)))
    assert column(findings, "loss") == [2 / n for n in range(1, 6)]
    assert not findings.is_guess


def test_a_nan_on_a_line_with_no_step_is_dated_by_the_line_before():
    log = "".join(f"step {10 * n} loss {1 + 1 / n}\n" for n in range(1, 11))
    assert outcome(log + "UserWarning: the loss is NaN\n") == ("nan-loss", 100)


def test_the_milliseconds_of_a_time_do_not_change_how_a_line_is_read():
    log = "".join(
        f"2023-12-03 10:{n:02}:{10 * (n % 6):02},124 TRAIN Batch 3/{100 * n} loss {80 - n}.5\n"
        for n in range(1, 15)
    )
    assert column(read(log), "step") == list(range(100, 1500, 100))
