"""The advice fits the log, and does what it says in the trainers that are installed."""

import math
import shutil

import pytest

from halfstep.log_doctor import report
from support.logs.reading import read
from support.logs.simulated import simulate
from support.logs.writers import write


def advice(log):
    return " ".join(report.advice(read(log)))


def test_a_run_that_was_nan_from_its_first_record_is_not_told_to_resume():
    lines = [str({"loss": 0.0, "grad_norm": math.nan, "epoch": n / 9}) for n in range(5)]
    assert "resume" not in advice("\n".join(lines)).lower()
    assert "resume" in advice(write("trainer", simulate("nan-loss"))).lower()


def test_start_up_skips_are_explained_only_where_there_are_some():
    assert "start-up" not in advice(write("prints", simulate("healthy")))
    assert "start-up" in advice(write("zero", simulate("healthy")))


def test_bf16_is_offered_only_where_it_could_help():
    assert "--bf16" in advice(write("megatron", simulate("collapse")))
    assert "bf16" not in advice(write("megatron", simulate("diverged")))
    assert "bf16" not in advice(write("megatron", simulate("nan-loss")))  # it has no loss scale


def test_deepspeed_is_not_told_to_lower_a_floor_that_cannot_go_below_one():
    assert "min_loss_scale" not in advice(write("zero", simulate("low-scale")))


@pytest.mark.slow
def test_trainer_resumes_with_the_lower_lr_only_as_advised(tmp_path):
    transformers = pytest.importorskip("transformers")
    from test_real_trainers import Model, samples

    def train(lr, steps, folder, checkpoint=None):
        arguments = transformers.TrainingArguments(
            str(tmp_path / folder),
            max_steps=steps,
            save_steps=5,
            logging_steps=1,
            learning_rate=lr,
            lr_scheduler_type="constant",
            use_cpu=True,
            report_to=[],
        )
        trainer = transformers.Trainer(Model(False), arguments, train_dataset=samples(64))
        trainer.train(resume_from_checkpoint=checkpoint)
        return [entry["learning_rate"] for entry in trainer.state.log_history if "loss" in entry]

    train(0.01, 5, "first")
    saved = tmp_path / "first" / "checkpoint-5"
    assert train(0.001, 8, "plain", str(saved)) == [0.01] * 8
    copy = shutil.copytree(
        saved, tmp_path / "copy", ignore=lambda *_: ["optimizer.pt", "scheduler.pt"]
    )
    assert train(0.001, 8, "advised", str(copy)) == [0.01] * 5 + [0.001] * 3


@pytest.mark.slow
def test_lightning_resumes_with_the_lower_lr_only_as_advised(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    import torch
    from test_real_trainers import Model, samples

    class Module(lightning.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.model, self.lr = Model(False), lr

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.lr)

    def fit(module, steps, **options):
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=steps, logger=False, enable_checkpointing=False
        )
        trainer.fit(module, torch.utils.data.DataLoader(samples(64), batch_size=8), **options)
        return trainer

    first, saved = Module(0.01), tmp_path / "saved.ckpt"
    fit(first, 8).save_checkpoint(saved)
    assert fit(Module(0.001), 12, ckpt_path=saved).optimizers[0].param_groups[0]["lr"] == 0.01
    advised = Module.load_from_checkpoint(saved, lr=0.001)
    assert torch.equal(advised.model.linear.weight, first.model.linear.weight)
    assert fit(advised, 4).optimizers[0].param_groups[0]["lr"] == 0.001


def test_a_plain_loop_whose_fp16_adam_makes_nans_is_cured_as_advised():
    torch = pytest.importorskip("torch")
    import halfstep.torch as hs

    def log_of(dtype, adam):
        torch.manual_seed(0)
        table = torch.nn.Embedding(9, 4).to(dtype)  # a row with no gradient gets 0 / 0
        optimizer, lines = adam(table.parameters(), lr=0.02), []
        for step in range(1, 31):
            loss = table(torch.tensor([0, 1, 2 + (step > 1)])).float().square().mean()
            optimizer.zero_grad()
            optimizer.backward(loss) if adam is hs.Adam else loss.backward()
            optimizer.step()
            lines.append(f"step {step} loss {loss.item():.4f}\n")
        return "".join(lines)

    assert "eps of 1e-8 rounds to 0" in advice(log_of(torch.float16, torch.optim.Adam))
    assert advice(log_of(torch.bfloat16, torch.optim.Adam)) == "Nothing to fix."
    assert advice(log_of(torch.float16, hs.Adam)) == "Nothing to fix."


@pytest.mark.slow
def test_lightning_gets_over_an_overflow_with_the_advised_precision(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    import torch
    from test_real_trainers import samples

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = torch.nn.Linear(4, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 1)
            layers[0].weight.data *= 1e5
            self.model = torch.nn.Sequential(*layers)

        def training_step(self, batch):
            loss = (self.model(batch["x"]).float() - batch["labels"]).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.02)

    def advice_after(precision):
        loader = torch.utils.data.DataLoader(samples(256), batch_size=32)
        lightning.Trainer(
            accelerator="cpu",
            precision=precision,
            max_steps=60,
            log_every_n_steps=4,
            logger=lightning.loggers.CSVLogger(tmp_path, name="", version=precision),
            enable_checkpointing=False,
        ).fit(Module(), loader)
        return advice((tmp_path / precision / "metrics.csv").read_bytes())

    assert 'precision="bf16-mixed"' in advice_after("16-true")
    assert advice_after("bf16-mixed") == "Nothing to fix."


def test_a_collapse_with_no_rise_before_it_points_to_its_batch_too():
    assert "check its batch" in advice(write("megatron", simulate("collapse")))
    assert "batch" not in advice(write("megatron", simulate("diverged")))


def test_a_doubtful_rise_is_told_what_to_do_if_it_lasts():
    log = "".join(f"step {n} loss {2.0 if n < 60 else 2.7}\n" for n in range(1, 100))
    assert read(log).diagnosis.verdict == "unclear"
    assert "resume from there" in advice(log)


@pytest.mark.parametrize("line", ["step {} loss {}", "{{'loss': {1}, 'epoch': 0.{0:03}}}"])
@pytest.mark.parametrize(("first_nan", "applies"), [(2, True), (200, False)])
def test_eps_is_blamed_only_for_a_nan_at_the_first_updates(line, first_nan, applies):
    losses = (3 - n / 200 if n < first_nan else math.nan for n in range(1, 220))
    log = "".join(line.format(n, loss) + "\n" for n, loss in enumerate(losses, 1))
    assert read(log).diagnosis.verdict == "nan-loss"
    assert ("eps" in advice(log).split()) == applies


def test_a_scale_that_sinks_between_applied_steps_points_to_the_batches():
    log = "".join(
        f"step {10 * n} loss {1 + 2 / n} loss_scale {2.0 ** (16 - n)}\n" for n in range(1, 60)
    )
    diagnosis = read(log).diagnosis
    assert (diagnosis.verdict, diagnosis.first_bad_step) == ("collapse", 170)
    assert "in a row" not in diagnosis.evidence
    assert "bad batch" in advice(log)
    assert "learning rate" not in advice(log)
