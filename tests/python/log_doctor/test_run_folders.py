"""A run's files on disk: event files, later attempts, and logs that show less than the others."""

import json
import math

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from halfstep.log_doctor.folder import examine_folder
from support.logs.reading import outcome, read

STEPS = range(10, 201, 10)
GOOD = {step: 1 + 20 / step for step in STEPS}
BAD = {step: loss if step < 130 else math.nan for step, loss in GOOD.items()}
RICH_BAR = (
    "Epoch 7/7  " + "\u2501" * 16 + " 25/25 0:00:01 \u2022 0:00:00 20.5it/s v_num: 0\n"
    "                                        train_loss: {}\n"
)


def write_events(path, losses, tag="train_loss"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for step, loss in losses.items():
            summary = {"value": [{"tag": tag, "simple_value": loss}]}
            writer.write(Event(step=step, summary=summary).SerializeToString())


def write(path, losses):
    if "tfevents" in path.name:
        return write_events(path, losses)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.write_text("step,loss\n" + "".join(f"{n},{x}\n" for n, x in losses.items()))


def outcome_of(folder):
    diagnosis = examine_folder(folder, {}).diagnosis
    return diagnosis.verdict, diagnosis.first_bad_step


@pytest.mark.parametrize(
    "names",
    [
        ("events.out.tfevents.100", "events.out.tfevents.200"),
        ("version_9/metrics.csv", "version_10/metrics.csv"),
        ("Dec31_23-00-00_a/events.out.tfevents.100", "Jan01_01-00-00_b/events.out.tfevents.200"),
    ],
)
@pytest.mark.parametrize(
    ("first", "last", "is_cleared"),
    [(110, 200, True), (110, 150, False), (10, 200, False)],
)
def test_only_a_resumed_run_that_got_as_far_clears_a_failure(
    names, first, last, is_cleared, tmp_path
):
    write(tmp_path / names[0], BAD)
    write(tmp_path / names[1], {n: loss for n, loss in GOOD.items() if first <= n <= last})
    assert outcome_of(tmp_path) == (("healthy", None) if is_cleared else ("nan-loss", 130))


@pytest.mark.parametrize("names", [("lr_1", "lr_2"), ("version_1", "version_0")])
def test_neither_another_experiment_nor_an_earlier_attempt_clears_it(names, tmp_path):
    write(tmp_path / names[0] / "metrics.csv", BAD)
    write(tmp_path / names[1] / "metrics.csv", {n: x for n, x in GOOD.items() if n > 100})
    assert outcome_of(tmp_path) == ("nan-loss", 130)


def test_an_attempt_that_resumed_after_a_blow_up_does_not_clear_it(tmp_path):
    blown = {n: loss if n < 130 else 40 + loss for n, loss in GOOD.items()}
    write(tmp_path / "version_0/metrics.csv", blown)
    write(tmp_path / "version_1/metrics.csv", {n: x for n, x in blown.items() if n > 150})
    assert outcome_of(tmp_path) == ("diverged", 130)
    assert "A later attempt, version_1" in " ".join(examine_folder(tmp_path, {}).notes)


def test_no_damaged_byte_of_an_event_file_hides_its_end(tmp_path):
    write_events(tmp_path / "events", BAD)
    data = (tmp_path / "events").read_bytes()
    for place in range(len(data) // 4, len(data) // 2):
        assert outcome(data[:place]) == ("healthy", None)  # one that is still being written
        found = read(data[:place] + bytes([data[place] ^ 0x40]) + data[place + 1 :]).diagnosis
        assert found.verdict == "unclear"
        assert "damaged" in found.evidence


@pytest.mark.parametrize(
    ("losses", "alone", "together"),
    [(GOOD, "unclear", ("healthy", None)), (BAD, "nan-loss", ("nan-loss", 130))],
)
def test_the_last_state_of_a_rich_bar_shows_no_health(losses, alone, together, tmp_path):
    console = RICH_BAR.format(losses[200])
    assert outcome(console) == (alone, None)
    (tmp_path / "console.log").write_text(console, encoding="utf-8")
    write(tmp_path / "metrics.csv", losses)
    assert outcome_of(tmp_path) == together


def test_a_folder_is_dated_by_a_log_that_has_steps(tmp_path):
    (tmp_path / "console.log").write_text("".join(f"loss {x} at {n}s\n" for n, x in BAD.items()))
    write(tmp_path / "metrics.csv", BAD)
    assert outcome((tmp_path / "console.log").read_text()) == ("nan-loss", 13)
    assert outcome_of(tmp_path) == ("nan-loss", 130)


def test_a_row_of_the_learning_rate_does_not_hide_the_epoch_of_the_next():
    rows = [f",1.5,{n},\n{n // 50},,{n},{2.31 + 0.04 * math.sin(n)}\n" for n in range(9, 400, 10)]
    assert outcome("epoch,lr-SGD,step,train_loss\n" + "".join(rows)) == ("unclear", None)


def test_damaged_json_is_named_as_the_cause():
    text = json.dumps([{"step": n, "loss": x} for n, x in BAD.items()])
    found = read(text.replace('"step": 100', '"step": 1#0')).diagnosis
    assert found.verdict == "unclear"
    assert "JSON is damaged" in found.evidence


@pytest.mark.parametrize(
    ("losses", "expected"), [(GOOD, ("healthy", None)), (BAD, ("nan-loss", 130))]
)
def test_a_chart_of_training_against_validation_has_a_folder_for_each(losses, expected, tmp_path):
    tag, overfit = "Training vs. Validation Loss", {step: step / 10 for step in STEPS}
    for name, values in (("Training", losses), ("Validation", overfit)):
        write_events(tmp_path / f"{tag}_{name}" / "events.out.tfevents.1", values, tag)
    assert outcome_of(tmp_path) == expected
