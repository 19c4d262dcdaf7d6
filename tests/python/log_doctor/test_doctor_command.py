"""What `halfstep doctor` prints, writes and returns."""

import gzip
import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from support.logs.reading import doctor
from support.logs.simulated import simulate
from support.logs.writers import write

HOSTILE = '<script>alert(1)</script><img src="x"> \x1b]0;title\x07 \u202e'


@pytest.fixture
def log(tmp_path):
    def make(name, fault, change=str):
        path = tmp_path / "train.log"
        path.write_bytes(change(write(name, simulate(fault))).encode())
        return path

    return make


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_exit_status_tells_health_from_trouble_from_no_answer(log, tmp_path, capsys):
    assert doctor(log("megatron", "healthy")) == 0
    assert doctor(log("megatron", "low-scale")) == 1
    capsys.readouterr()
    for path in (log("megatron", "healthy", lambda _: "hello\n"), tmp_path / "absent", tmp_path):
        assert doctor(path, "--json") == 2
        out, err = capsys.readouterr()
        assert out == ""
        assert str(path) in err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty. Most trainers log to standard error"),
        (b"\x7fELF\2\1\1" + bytes(300), "it is binary, not text. Pass the run's console log"),
        (b"PK\3\4" + bytes(30), "a PyTorch checkpoint, a workbook or another zip archive. Pass"),
        ("hello".encode("utf-16"), "it holds no training record"),
        (gzip.compress(b"hello", mtime=0), "it holds no training record"),
    ],
    ids=["empty", "program", "checkpoint", "utf-16", "gzip"],
)
def test_the_wrong_kind_of_file_is_named_with_what_to_pass(content, message, tmp_path, capsys):
    (tmp_path / "file").write_bytes(content)
    assert doctor(tmp_path / "file") == 2
    assert message in capsys.readouterr().err


def test_a_folder_or_a_missing_file_gets_what_to_pass(tmp_path, capsys):
    for path, problem in ((tmp_path, "no training log"), (tmp_path / "absent", "no such file")):
        assert doctor(path) == 2
        assert f"{problem}. Pass the run's console log" in capsys.readouterr().err


def test_tensorboards_csv_export_needs_no_option(tmp_path):
    rows = "".join(f"{1.7e9 + step},{step},{3 - step / 100}\n" for step in range(40))
    (tmp_path / "loss.csv").write_text("Wall time,Step,Value\n" + rows)
    assert doctor(tmp_path / "loss.csv") == doctor(tmp_path / "loss.csv", "--loss", "Value") == 0


@pytest.mark.parametrize(
    ("name", "flag"),
    [("fairseq-new", "--reset-lr-scheduler"), ("megatron", "--no-load-optim"), ("zero", '"bf16"')],
)
def test_the_answer_has_the_verdict_the_lines_and_the_trainers_flags(log, name, flag, capsys):
    doctor(log(name, "collapse"))
    answer = capsys.readouterr().out
    assert answer.startswith("Verdict: collapse, first bad step ")
    assert "  line " in answer
    assert flag in answer
    assert "halfstep.torch.diagnose" in answer
    assert len(answer.splitlines()) < 25


def test_json_is_strict_and_tells_nan_from_missing(log, capsys):
    doctor(log("megatron", "nan-loss"), "--json")
    answer = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (answer["format"], answer["verdict"]) == ("megatron", "nan-loss")
    assert answer["first_bad_step"] == 310
    assert [point["step"] for point in answer["series"]] == list(range(10, 501, 10))
    assert (answer["series"][-1]["loss"], answer["series"][-1]["grad_norm"]) == (None, "NaN")


def test_the_page_plots_three_series_and_marks_every_skip(log, tmp_path):
    doctor(log("halfstep", "diverged"), "--html", tmp_path / "out.html")
    page = Page(tmp_path / "out.html")
    paths = [attributes for tag, attributes in page.elements if tag == "path"]
    assert sum(path["class"] == "series" for path in paths) == 3
    skips = simulate("diverged")[-1].skips
    assert [path["d"].count("M") for path in paths if path["class"] == "skip"] == [skips] * 3
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.elements)


def test_text_from_the_log_stays_text(log, tmp_path, capsys):
    path = log("apex", "collapse", lambda text: text.replace("\n", f" {HOSTILE}\n"))
    doctor(path.rename(tmp_path / "<img>.log"), "--html", tmp_path / "out.html")
    page, answer = Page(tmp_path / "out.html"), capsys.readouterr().out
    assert not {"script", "img"} & {tag for tag, _ in page.elements}
    for text in (page.text, answer):
        assert "<script>alert(1)</script>" in text
        assert not {"\x1b", "\x07", "\u202e"} & set(text)


def test_the_page_never_overwrites_the_log(log, tmp_path, capsys):
    path = log("thseq", "healthy")
    before = path.read_bytes()
    assert doctor(path, "--html", path) == 2
    assert path.read_bytes() == before
    assert doctor(path, "--html", tmp_path / "absent" / "out.html") == 2
    assert "cannot write the page" in capsys.readouterr().err


def test_an_archive_that_is_cut_off_is_read_and_says_so(tmp_path, capsys):
    log = tmp_path / "train.csv.gz"
    log.write_bytes(gzip.compress(b"step,loss\n1,3.0\n2,2.0\n3,1.5\n")[:-6])
    assert doctor(log) == 0
    answer = capsys.readouterr().out
    assert "cut off" in answer
    assert "Lines with a loss: 3 used, 0 passed over." in answer


def test_the_page_plots_the_learning_rate(log, tmp_path):
    doctor(log("trainer", "diverged"), "--html", tmp_path / "out.html")
    labels = [
        attributes.get("aria-label") for _, attributes in Page(tmp_path / "out.html").elements
    ]
    assert "Learning rate by step" in labels


def test_a_name_that_the_log_lacks_is_refused(log, capsys):
    assert doctor(log("csv", "healthy"), "--grad-norm", "g2") == 2
    assert "no metric named 'g2'" in capsys.readouterr().err


def test_gzip_on_standard_input_is_read_without_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "halfstep", "doctor", "-", "--json"]
    data = gzip.compress(write("fused", simulate("collapse")).encode())
    result = subprocess.run(command, input=data, capture_output=True, check=False)
    assert (result.returncode, json.loads(result.stdout)["first_bad_step"]) == (1, 301)
    assert b"torch" not in result.stderr


@pytest.mark.parametrize(
    "text",
    ["step,train/fit,lr\n1,2.3,0.1\n", "step 1 train/fit=2.3\n", '{"step": 1, "train/fit": 2.3}\n'],
)
def test_a_misspelt_name_gets_the_nearest_ones(text, tmp_path, capsys):
    (tmp_path / "train.log").write_text(text)
    for path in (tmp_path / "train.log", tmp_path):
        assert doctor(path, "--loss", "train_fit") == 2
        assert "The nearest names in it are: train/fit" in capsys.readouterr().err
