"""Which lines are the header of a table, and which only have commas in them."""

import io
import json

import numpy as np
import pytest

from halfstep.log_doctor.folder import examine_folder
from support.logs.reading import column, outcome, read

STEPS = [f"step {10 * n} loss {(1 + 2 / n) * (50 if n > 14 else 1):.4f}\n" for n in range(1, 21)]


@pytest.mark.parametrize("place", [0, 7, 20])
@pytest.mark.parametrize(
    "lines",
    [
        "    _, _, main_loss = self.forward(batch, kwargs)\n",
        "    return total_loss(outputs, targets, loss)\n",
        "prediction_loss_only=False,\n",
        "It takes a batch of any size and returns the loss, as before\n",
        "To be tried next, another loss\n" + "and so on\n" * 4,
    ],
)
@pytest.mark.parametrize("numbers", [" 0.5, 0.25, 0.125, 1, 2, 3, 4\n", ", kind='lm', n=None)\n"])
def test_code_settings_and_prose_are_no_header(lines, numbers, place):
    log = "".join([*STEPS[:place], lines, numbers, *STEPS[place:]])
    assert outcome(log) == ("diverged", 150)


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_what_numpy_saves_under_a_header(delimiter):
    rows, file = [(100 * n, 2 / (n + 1), 9.0 + n) for n in range(8)], io.StringIO()
    np.savetxt(file, rows, delimiter=delimiter, header="step, loss_train, loss_test")
    findings = read(file.getvalue())
    assert column(findings, "step") == [row[0] for row in rows]
    assert column(findings, "loss") == [row[1] for row in rows]


def test_three_columns_with_no_header_are_not_one_grouped_number(tmp_path):
    losses = [756.5, 326.5, 201.5, 150.5, 9e4, 8e5, 7e6]
    rows = "".join(f"{n},{100 * n},{loss}\n" for n, loss in enumerate(losses, 1))
    assert column(read(rows), "loss") == losses
    (tmp_path / "critic_loss.csv").write_text(rows)
    (tmp_path / "val_loss.csv").write_text("1,100,nan\n2,200,nan\n")
    findings = examine_folder(tmp_path, {})
    assert (findings.diagnosis.verdict, findings.diagnosis.first_bad_step) == ("diverged", 500)
    assert len(findings.runs) == 1


@pytest.mark.parametrize("indent", [None, 2])
def test_json_whose_keys_number_the_rows_as_pandas_saves_it(indent):
    losses = [2.3, 2.0, 1.8, 1.7, 1.6, 30.0, 80.0, 300.0]
    by_column = {"loss": dict(enumerate(losses)), "val_loss": dict.fromkeys(range(8), 2.5)}
    by_row = {n: {"loss": loss, "val_loss": 2.5} for n, loss in enumerate(losses)}
    for table in (by_column, by_row):
        findings = read(json.dumps(table, indent=indent))
        assert (findings.diagnosis.verdict, column(findings, "loss")) == ("diverged", losses)


def test_json_lines_that_begin_with_a_value_for_each_class_keep_their_first():
    rows = ({"recall": {0: 0.5, 1: 0.6}, "step": n, "loss": 6 / n} for n in (1, 2, 3))
    assert column(read("".join(f"{json.dumps(row)}\n" for row in rows)), "loss") == [6, 3, 2]
