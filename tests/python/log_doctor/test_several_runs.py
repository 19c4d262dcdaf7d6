"""Several runs in one file are each judged, and one run is judged alike from each of its logs."""

import json
import math
import sys

import pytest

from support.logs.reading import column, doctor, outcome, read
from support.logs.simulated import simulate
from support.logs.writers import write

GOOD = [3 - n / 50 for n in range(30)]
BAD = [*(loss + 0.01 for loss in GOOD[:20]), *(10.0 * n for n in range(1, 11))]
ROWS = list(enumerate(zip(GOOD, BAD, strict=True), 1))


def verdicts(findings):
    return {run.name: run.diagnosis.verdict for run in findings.runs}


@pytest.mark.parametrize(
    "log",
    [
        '"Step","a - train/loss","a - train/loss__MIN","b - train/loss"\n'
        + "".join(f'"{n}","{a}","{a}","{b}"\n' for n, (a, b) in ROWS),
        "run,step,loss\n" + "".join(f"a,{n},{a}\nb,{n},{b}\n" for n, (a, b) in ROWS),
        "run,tag,step,value\n" + "".join(f"a,loss,{n},{a}\nb,loss,{n},{b}\n" for n, (a, b) in ROWS),
        "".join(f"[a] step {n} loss {a}\n[b] step {n} loss {b}\n" for n, (a, b) in ROWS),
    ],
    ids=["columns", "rows", "one metric a row", "prints"],
)
def test_a_healthy_run_does_not_hide_the_one_beside_it(log):
    findings = read(log)
    assert (findings.diagnosis.verdict, findings.diagnosis.first_bad_step) == ("diverged", 21)
    assert (len(findings.runs), verdicts(findings)["b"]) == (2, "diverged")


def test_a_new_run_from_the_start_does_not_hide_the_one_before():
    log = "".join(f"step {n} loss {x}\n" for run in (BAD, GOOD) for n, x in enumerate(run, 1))
    assert outcome(log) == ("diverged", 21)
    assert list(verdicts(read(log)).values()) == ["diverged", "healthy"]


@pytest.mark.parametrize(("later_skips", "verdict"), [(0, "healthy"), (10, "collapse")])
def test_deepspeeds_engines_keep_their_own_counts(later_skips, verdict):
    log = "".join(
        f"[Rank 0] step={10 * n}, skipped=3, lr=[1e-05]\n"
        f"[Rank 0] step={10 * n}, skipped={2 + later_skips * max(0, n - 5)}, lr=[5e-06]\n"
        for n in range(1, 9)
    )
    findings = read(log)
    assert verdicts(findings) == {"engine 1": "healthy", "engine 2": verdict}
    assert findings.diagnosis.verdict == verdict
    assert "Skipped steps: 3," in findings.runs[0].diagnosis.evidence


def test_trainers_console_and_its_state_agree_though_only_one_shows_the_scaler():
    history, console = [], ""
    for step in range(1, 100):
        loss = 4 - step / 100 if step <= 60 else 70.0 if step <= 64 else 0.0
        if step > 62:
            scale = 2.0 ** (78 - step)
            console += f"halfstep: step={step} skipped=1 grad_norm=nan loss_scale={scale:.9g}\n"
        if step % 2 == 0:
            norm = 1.0 if step <= 62 else math.nan
            entry = {"loss": loss, "grad_norm": norm, "learning_rate": 0.1, "epoch": step / 1000}
            console += f"\r 1%|#| {step}/1000 [00:01<00:09, 9it/s]{entry}\n"
            history.append({**entry, "step": step})
    state = json.dumps({"log_history": history}, indent=2, sort_keys=True)
    assert outcome(console) == outcome(state) == ("diverged", 62)


def write_events(folder, losses, start=1):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(folder), filename_suffix=f".{start}")
    for step, loss in enumerate(losses, start):
        for tag, value in {"train/loss": loss, "train/lr": 0.5, "eval/loss": 99.0}.items():
            event = Event(step=step)
            event.summary.value.add(tag=tag, simple_value=value)
            writer.add_event(event)
    writer.close()
    return max(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns)


def test_an_event_file_is_read(tmp_path):
    findings = read(write_events(tmp_path, BAD).read_bytes())
    assert (findings.format, findings.diagnosis.first_bad_step) == ("tensorboard", 21)
    assert column(findings, "loss") == pytest.approx(BAD)
    assert column(findings, "lr") == [0.5] * len(BAD)


def test_an_event_file_names_the_extra_that_it_needs(tmp_path, monkeypatch, capsys):
    path = write_events(tmp_path, GOOD)
    monkeypatch.setitem(sys.modules, "tensorboard.util.tensor_util", None)
    assert doctor(path) == doctor(tmp_path) == 2
    assert capsys.readouterr().err.count("halfstep[tensorboard]") == 2


def answer(path, capsys):
    doctor(path, "--json")
    return json.loads(capsys.readouterr().out)


def test_a_folders_event_files_are_one_log(tmp_path, capsys):
    write_events(tmp_path / "runs" / "a", BAD[:20])
    write_events(tmp_path / "runs" / "a", BAD[20:], start=21)
    found = answer(tmp_path, capsys)
    assert (found["verdict"], found["first_bad_step"], found["records"]) == ("diverged", 21, 30)


def test_a_runs_folder_is_judged_by_its_last_checkpoint_and_a_checkpoint_by_its_own(
    tmp_path, capsys
):
    for step in (90, 400):
        folder = tmp_path / f"checkpoint-{step}"
        folder.mkdir()
        state = write("trainer-state", simulate("nan-loss", length=step))
        (folder / "trainer_state.json").write_text(state)
        (folder / "optimizer.pt").write_bytes(b"PK\3\4")
    (tmp_path / "install.log").write_text(other := "1 numpy 1.26\n2 torch 2.5\n")
    assert answer(tmp_path / "checkpoint-90", capsys)["verdict"] == "healthy"
    found = answer(tmp_path, capsys)
    assert [run["verdict"] for run in found["runs"]] == [found["verdict"]] == ["nan-loss"]
    assert doctor(tmp_path, "--html", tmp_path / "install.log") == 2
    assert (tmp_path / "install.log").read_text() == other


@pytest.mark.parametrize("column", ["mode", "split"])
def test_rows_that_are_marked_as_validation_are_passed_over(column):
    rows = [(n, "train", 3 - n / 10) for n in range(9)] + [(n, "val", 90.0) for n in range(9, 13)]
    findings = read(f"step,{column},loss\n" + "".join(f"{n},{s},{x}\n" for n, s, x in rows))
    assert (findings.diagnosis.verdict, findings.loss_lines.validation) == ("healthy", 4)


def test_a_validation_folder_beside_a_training_one_is_passed_over(tmp_path):
    for name, growth in (("Loss_train", 0.9), ("Loss_val", 2.0)):
        (tmp_path / name).mkdir()
        rows = "".join(f"{n},{3 * growth**n}\n" for n in range(12))
        (tmp_path / name / "metrics.csv").write_text(f"step,loss\n{rows}")
    assert doctor(tmp_path) == 0
    assert doctor(tmp_path / "Loss_val") == 1


def test_folds_with_no_count_are_told_apart_by_their_headings():
    def fold(number, losses):
        return f"=== Fold {number} ===\n" + "".join(f"train loss {x}\n" for x in losses)

    good = [2.1, 1.3, 0.8, 0.6, 0.5]
    findings = read(fold(1, good) + fold(2, [*good, "nan", "nan"]) + fold(3, good))
    assert [run.diagnosis.verdict for run in findings.runs] == ["healthy", "nan-loss", "healthy"]
    assert findings.runs[1].name == "fold 2"


@pytest.mark.parametrize(
    ("later", "verdict"),
    [([340, 130, 70, 40, 24], "unclear"), ([340, 9, 2, 1, 0.4], "healthy"), ([5, 4, 3], "healthy")],
)
def test_a_second_stage_is_measured_against_the_start_of_the_first(later, verdict):
    stages = ([2.2, 1.5, 1.0, 0.7, 0.5, 0.4], later)
    log = "".join(f"epoch {n} loss {x}\n" for stage in stages for n, x in enumerate(stage))
    assert read(log).diagnosis.verdict == verdict


def test_a_failure_that_the_means_prove_is_dated_by_the_single_steps():
    def lines(n):
        yield f"step {10 * n} loss {(1 + n % 2 / 50) * (1.4 if n >= 22 else 1)}\n"
        if n % 5 == 0:
            yield f"step {10 * n} avg_loss {(1 + 1 / n) * (40 if n >= 30 else 1)}\n"

    diagnosis = read("".join(line for n in range(1, 51) for line in lines(n))).diagnosis
    assert (diagnosis.verdict, diagnosis.first_bad_step) == ("diverged", 220)


def test_a_good_excerpt_of_the_same_steps_is_no_resumed_run():
    def excerpt(steps, bad_from=10**6):
        return "".join(f"iter {n}: loss {'nan' if n >= bad_from else 3 + 9 / n}\n" for n in steps)

    failed = excerpt(range(500, 600, 10), bad_from=560)
    assert outcome(failed + excerpt(range(500, 600, 10))) == ("nan-loss", 560)
    assert outcome(failed + excerpt(range(530, 600, 10))) == ("healthy", None)
