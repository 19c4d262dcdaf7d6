"""A run's lines or losses give one verdict, whatever they were pasted or saved into."""

import json

import pytest

from support.logs.reading import column, outcome, read

FALL = [round(2.3 * 0.9**n + 0.02 * (n % 3), 4) for n in range(14)]
ENDS = {
    "healthy": [],
    "diverged": [30.5, 90.5, 400.5, 900.5],
    "nan-loss": [float("nan")] * 4,
}
LINES = [
    "Epoch [{n}/30], Loss: {loss}",
    "2026-01-01 10:00:{n:02} INFO step {n} loss {loss} time 31ms",
    "[{n}/30] loss: {loss}",
    "{{'loss': {loss}, 'learning_rate': 0.0001, 'epoch': 0.{n:02}}}",
]


def notebook(text, indent):
    output = {"name": "stdout", "output_type": "stream", "text": text}
    cell = {"cell_type": "code", "outputs": [output], "source": ["loss = 0.0\n"]}
    return json.dumps({"cells": [cell], "nbformat": 4}, indent=indent)


WRAPPERS = {
    "one line": " ".join,
    "a string's repr": lambda lines: repr("\n".join(lines)),
    "notebook": lambda lines: notebook("\n".join(lines).splitlines(keepends=True), 1),
    "notebook on one line": lambda lines: notebook("\n".join(lines), None),
    "kaggle": lambda lines: json.dumps(
        [{"stream_name": "stdout", "time": n, "data": f"{line}\n"} for n, line in enumerate(lines)]
    ).replace("}, {", "}\n,{"),
}


@pytest.mark.parametrize("verdict", ENDS)
@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_printed_lines_in_a_wrapper(wrapper, line, verdict):
    lines = [line.format(n=n, loss=loss) for n, loss in enumerate(FALL + ENDS[verdict], 1)]
    assert outcome(WRAPPERS[wrapper](lines)) == (verdict, 15 if ENDS[verdict] else None)


@pytest.mark.parametrize(
    "line",
    [
        "loss: {} box loss: 7.0 cls loss: 3.0 obj loss: 40.0",
        "epoch 1 loss {} acc 0.5 val loss 7.0 acc 0.2 test loss 3.0 acc 0.1 ema loss 40.0",
        "step 5 loss {} task 1 loss 7.0 task 2 loss 3.0 task 3 loss 40.0 task 4 loss 9.0",
    ],
)
def test_the_losses_of_one_step_stay_one_record(line):
    assert column(read("".join(line.format(loss) + "\n" for loss in FALL)), "loss") == FALL


@pytest.mark.parametrize("verdict", ENDS)
def test_losses_with_no_name(verdict):
    losses = FALL + ENDS[verdict]
    timed = "".join(f"{1700000000000 + 937 * n} {loss} {n}\n" for n, loss in enumerate(losses, 1))
    expected = verdict, 15 if ENDS[verdict] else None
    assert outcome(json.dumps(losses)) == outcome(timed) == expected


def numbered(losses):
    return enumerate(losses, 1)


def printed_frame(losses):
    rows = (f"{n - 1:<2}  {n:5}  {loss:10}  {0.5:8}\n" for n, loss in numbered(losses))
    return "    epoch  train_loss  val_loss\n" + "".join(rows)


HISTORIES = {
    "printed list": lambda losses: f"Finished training\nTrain losses: {losses}\n",
    "printed dict": lambda losses: str({"val_loss": [9.0] * len(losses), "loss": losses}),
    "printed tensors": lambda losses: f"loss: [{', '.join(f'tensor({x})' for x in losses)}]",
    "one row": lambda losses: ",".join(map(str, losses)) + "\n",
    "transposed": lambda losses: (
        f",{','.join(str(n) for n, _ in numbered(losses))}\nloss,{','.join(map(str, losses))}\n"
    ),
    "melted": lambda losses: (
        "epoch,variable,value\n"
        + "".join(f"{n},train_loss,{loss}\n" for n, loss in numbered(losses))
        + "".join(f"{n},acc,{n / 20}\n" for n, _ in numbered(losses))
    ),
    "long JSON": lambda losses: "".join(
        f"{json.dumps({'step': n, 'name': name, 'value': value})}\n"
        for n, loss in numbered(losses)
        for name, value in (("loss", loss), ("accuracy", n / 20))
    ),
    "pairs": lambda losses: json.dumps([*numbered(losses)]),
    "keyed": lambda losses: json.dumps({f"epoch_{n}": {"loss": x} for n, x in numbered(losses)}),
    "sorted keys": lambda losses: json.dumps(
        {"loss": {str(n): loss for n, loss in numbered(losses)}}, sort_keys=True
    ),
    "columns and data": lambda losses: json.dumps(
        {
            "columns": ["acc", "step", "loss"],
            "index": [*range(len(losses))],
            "data": [[0.5, n, loss] for n, loss in numbered(losses)],
        }
    ),
    "splits": lambda losses: json.dumps({"val": [9.0] * len(losses), "train": losses}),
    "lists of terms": lambda losses: (
        "Step   Train loss   Test loss   Test metric\n"
        + "".join(
            f"{n}   [{x / 4:.3e}, {x * 3 / 4:.3e}]   [1.0, 2.0]   []\n" for n, x in numbered(losses)
        )
    ),
    "counter after the name": lambda losses: "".join(
        f"Loss step {n}:  {x}\n" for n, x in numbered(losses)
    ),
    "series": lambda losses: ",0\n" + "".join(f"{n},{loss}\n" for n, loss in numbered(losses)),
    "printed frame": printed_frame,
    "savetxt": lambda losses: "".join(f"{n:.18e},{x:.18e},{x:.18e}\n" for n, x in numbered(losses)),
    "sentence": lambda losses: "".join(
        f"After {n} training step(s), loss on training batch is {x}.\n" for n, x in numbered(losses)
    ),
}


@pytest.mark.parametrize("verdict", ENDS)
@pytest.mark.parametrize("history", HISTORIES)
def test_a_history_as_people_print_or_save_it(history, verdict):
    log = HISTORIES[history](FALL + ENDS[verdict])
    assert outcome(log) == (verdict, 15 if ENDS[verdict] else None)


def test_a_row_that_ends_in_empty_cells_has_lost_its_losses():
    assert outcome(f"loss,{','.join(map(str, FALL))},,,\n")[0] == "unclear"


@pytest.mark.parametrize(
    "line", ["losses: [{}, 0.1, 0.1, 0.1, 5.0, 60.0, 700.0]", "[0.1, 0.1, 0.1, 5.0, 60.0, 700.0]"]
)
def test_lists_between_the_steps_are_no_history(line):
    log = "".join(f"step {n} loss {loss}\n{line.format(loss)}\n" for n, loss in numbered(FALL))
    findings = read(log)
    assert (findings.diagnosis.verdict, column(findings, "loss")) == ("healthy", FALL)


@pytest.mark.parametrize("verdict", ENDS)
def test_a_history_that_is_printed_again_as_it_grows(verdict):
    losses = FALL + ENDS[verdict]
    log = "".join(f"losses: {losses[:n]}\n" for n, _ in numbered(losses))
    assert outcome(log) == (verdict, 15 if ENDS[verdict] else None)


@pytest.mark.parametrize("delimiter", [", ", ";", "\t", '","'])
def test_a_transposed_table_as_a_spreadsheet_saves_it(delimiter):
    losses = FALL + ENDS["diverged"]
    rows = [["", *(f"{n}.0" for n, _ in numbered(losses))], ["loss", *map(str, losses)]]
    quote = '"' * ('"' in delimiter)
    log = "".join(f"{quote}{delimiter.join(row)}{quote}\n" for row in rows)
    assert outcome(log) == ("diverged", 15)


def test_a_melted_table_with_decimal_commas():
    log = HISTORIES["melted"](FALL + ENDS["diverged"]).replace(",", ";").replace(".", ",")
    assert outcome(log) == ("diverged", 15)


def test_a_series_that_is_named_only_by_its_split_may_be_an_accuracy():
    assert outcome(json.dumps({"train": [n / 20 for n in range(4, 20)]}))[0] == "unclear"


@pytest.mark.parametrize("line", ["Loss step {}: {}", "Loss (epoch {}): {}", "Loss at step {}: {}"])
@pytest.mark.parametrize("given", [{}, {"loss": "Loss"}])
def test_a_counter_between_a_name_and_its_value(line, given):
    findings = read("".join(line.format(*pair) + "\n" for pair in numbered(FALL)), **given)
    assert (column(findings, "loss"), findings.is_guess) == (FALL, False)
    assert column(findings, "step") == [n for n, _ in numbered(FALL)]


def test_a_notebooks_plots_are_not_its_printed_lines():
    book = json.loads(notebook([f"step {n} loss {x}\n" for n, x in numbered(FALL)], 1))
    svg = "".join(f"L {300.5 + n} 248.5 \n<!-- loss {n}e9 -->\n" for n in range(99))
    book["cells"][0]["outputs"].append({"data": {"image/svg+xml": svg}})
    findings = read(json.dumps(book, indent=1))
    assert (findings.diagnosis.verdict, column(findings, "loss")) == ("healthy", FALL)
    assert findings.loss_lines.used == len(FALL)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("paste", ["```json\n{}\n```\n", "# my run\n\n{}\n", "// my run\n{}"])
def test_a_json_document_under_a_fence_or_a_comment(paste, indent):
    losses = FALL + ENDS["diverged"]
    table = {"columns": ["step", "loss"], "data": [*numbered(losses)]}
    findings = read(paste.format(json.dumps(table, indent=indent)))
    assert (findings.diagnosis.first_bad_step, column(findings, "loss")) == (15, losses)
