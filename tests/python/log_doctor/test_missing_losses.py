"""Logs whose steps go on after their last loss."""

import json

import pytest

from support.logs.reading import outcome, read

LOSSES = [round(2.3 * 0.95**n + 0.01 * (n % 3), 4) for n in range(20)]


def cell(loss):
    return "" if loss is None else loss


# The head of a log, and its line for a step and a loss that may be missing.
LAYOUTS = {
    "csv": ("step,loss\n", lambda step, loss: f"{step},{cell(loss)}"),
    "csv with a rate": ("step,loss,lr\n", lambda step, loss: f"{step},{cell(loss)},0.001"),
    "null": ("", lambda step, loss: json.dumps({"step": step, "loss": loss})),
    "no key": (
        "",
        lambda step, loss: json.dumps({"step": step} | ({"loss": loss} if loss else {})),
    ),
    "None": ("", lambda step, loss: f"step {step} loss {loss} lr 0.001"),
    "left out": (
        "",
        lambda step, loss: f"Steps: {step} {f'loss: {loss}' if loss else ''} acc: 0.9",
    ),
}


def log_of(layout, losses):
    head, line = LAYOUTS[layout]
    return head + "".join(f"{line(10 * n, loss)}\n" for n, loss in enumerate(losses, 1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_loss_that_stops_being_shown_is_not_healthy(layout):
    diagnosis = read(log_of(layout, [*LOSSES, None, None])).diagnosis
    assert (diagnosis.verdict, diagnosis.first_bad_step) == ("unclear", 210)
    assert "with no loss" in diagnosis.evidence


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_loss_may_still_be_on_its_way(layout):
    assert outcome(log_of(layout, [*LOSSES, None])) == ("healthy", None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_loss_may_be_logged_less_often_than_the_step(layout):
    sparse = [each for loss in LOSSES for each in (loss, None, None, None)]
    assert outcome(log_of(layout, sparse)) == ("healthy", None)
    assert outcome(log_of(layout, sparse + [None] * 5))[0] == "unclear"


def test_rows_stand_in_for_the_count_of_a_table_that_has_none():
    rows = "loss,lr\n" + "".join(f"{loss},0.001\n" for loss in LOSSES)
    assert outcome(rows + ",0.001\n") == ("healthy", None)
    assert outcome(rows + ",0.001\n" * 2) == ("unclear", None)


def test_a_row_of_nothing_but_its_index_lacks_a_loss_and_an_empty_row_does_not():
    rows = ",loss\n" + "".join(f"{n},{loss}\n" for n, loss in enumerate(LOSSES))
    assert outcome(rows + "20,\n21,\n")[0] == "unclear"
    assert outcome(rows + ",\n,\n,\n") == ("healthy", None)


def test_an_evaluation_may_count_further_than_the_training_did():
    after = "".join(f"step {n} accuracy 0.91\n" for n in range(10, 900, 10))
    assert outcome(log_of("None", LOSSES) + after) == ("healthy", None)


def test_a_run_may_end_before_another_in_its_table():
    shorter = LOSSES[:10] + [""] * 10
    rows = (f"{n},{a},{b}\n" for n, (a, b) in enumerate(zip(LOSSES, shorter, strict=True)))
    assert outcome("Step,one - loss,two - loss\n" + "".join(rows)) == ("healthy", None)


def test_a_lone_column_shows_a_nan_as_a_pair_of_quotes():
    rows = "loss\n" + "".join(f"{loss}\n" for loss in LOSSES)
    assert outcome(rows + "\n\n\n") == ("healthy", None)
    assert outcome(rows + '""\n' * 2) == ("unclear", None)


@pytest.mark.parametrize("line", ["loss: {loss}\n", "[{n}/600] loss: {loss}\n"])
def test_a_word_in_the_place_of_the_loss_needs_no_named_step(line):
    lines = [line.format(n=n, loss=loss) for n, loss in enumerate([*LOSSES, None, None], 1)]
    assert outcome("".join(lines[:-1])) == ("healthy", None)
    assert outcome("".join(lines)) == ("unclear", None)


@pytest.mark.parametrize("nan", ["-nan(ind)", "1.#QNAN", "-1.#IND00", "1.#INF"])
def test_a_table_may_hold_the_nans_of_microsofts_library(nan):
    assert outcome(log_of("csv", [*LOSSES, nan, nan, nan])) == ("nan-loss", 210)


def test_last_cells_that_are_not_understood_are_no_sign_of_health():
    assert outcome(log_of("csv", [*LOSSES, "#DIV/0!", "#DIV/0!"])) == ("unclear", 210)
