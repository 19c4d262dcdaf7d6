import gc
import math
import pickle

import lightning
import pytest
import torch
import transformers
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import halfstep.torch as hs
from support.small_models import Case, build, step


def started(family="mlp", dtype=torch.float16, **options):
    case = build(family, dtype)
    optimizer = hs.AdamW(case.model.parameters(), scaler=hs.LossScaler(2.0**20), **options)
    doctor = hs.Doctor(case.model, optimizer)
    while optimizer._run_state.engines.progress.applied < 3:
        step(case, optimizer)
    assert doctor.finding is None
    return case, optimizer, doctor


def until_collapse(case, optimizer):
    first = optimizer.report.step
    with pytest.raises(hs.TrainingCollapsed) as caught:
        [step(case, optimizer) for _ in range(60)]
    assert not _get_current_dispatch_mode_stack()
    assert not any(module._forward_hooks for module in case.model.modules())
    return caught.value, optimizer.report.step - first


@pytest.mark.parametrize("family", ["mlp", "causal", "llama"])
@pytest.mark.parametrize(
    ("cause", "edit", "steps"),
    [
        ("forward-overflow", lambda y: (y + 300) * 1000 * 0, 8),
        ("invalid-operation", lambda y: (y * 0).sqrt(), 8),
        ("gradient-explosion", lambda y: y + (y - y.detach()) * 6e4 * 6e4 * 6e4 * 6e4, 20),
    ],
)
def test_a_hopeless_run_stops_early_and_says_what_where_and_since_when(family, cause, edit, steps):
    case, optimizer, _ = started(family)
    case.edit_output(edit)
    error, taken = until_collapse(case, optimizer)
    diagnosis = pickle.loads(pickle.dumps(error)).diagnosis
    assert (diagnosis.cause, diagnosis.where, diagnosis.verdict) == (cause, case.inner, "collapse")
    assert steps <= taken <= steps + 6
    assert "since update 3" in str(error)
    assert diagnosis.advice in str(error)
    assert len(str(error).splitlines()) <= 4


def test_a_bad_weight_is_named():
    case, optimizer, _ = started()
    case.model[2].weight.data[0, 0] = math.nan
    diagnosis = until_collapse(case, optimizer)[0].diagnosis
    assert (diagnosis.cause, diagnosis.where) == ("bad-weights", "2.weight")


def test_a_batch_norm_that_bad_input_has_poisoned_is_not_taken_for_the_cause():
    case, optimizer, _ = started("convolutional", max_consecutive_skips=10)
    case.features = case.features * math.nan
    assert until_collapse(case, optimizer)[0].diagnosis.cause == "bad-input"
    finding = hs.diagnose(case.model, case.loss, optimizer)
    assert finding.cause == "bad-input"
    assert "1.running_mean is not finite" in str(finding)


def test_a_nan_from_the_loss_function_is_not_blamed_on_the_model():
    case, optimizer, _ = started()
    case.weight = math.nan
    diagnosis = until_collapse(case, optimizer)[0].diagnosis
    assert (diagnosis.cause, diagnosis.where) == ("invalid-operation", "loss")


def test_bad_batches_are_outlived_and_named_if_they_never_end():
    case, optimizer, doctor = started(max_consecutive_skips=15)
    good, case.features = case.features, case.features * math.nan
    for _ in range(10):
        step(case, optimizer)
    assert (doctor.finding.cause, doctor.finding.where) == ("bad-input", "0")
    bad, case.features = case.features, good
    step(case, optimizer)
    assert not any(module._forward_hooks for module in case.model.modules())
    case.features = bad
    error, taken = until_collapse(case, optimizer)
    assert (error.diagnosis.cause, taken) == ("bad-input", 15)


def test_an_explosion_that_skips_nothing_is_stopped_too():
    case, optimizer, _ = started(dtype=torch.bfloat16, lr=1e-6)
    case.edit_output(lambda y: y + (y - y.detach()) * 1e9)
    diagnosis = until_collapse(case, optimizer)[0].diagnosis
    assert (diagnosis.cause, diagnosis.where) == ("gradient-explosion", "2")
    assert diagnosis.verdict == "diverged"


def test_clipping_before_the_step_does_not_hide_an_explosion():
    def clipped_step():
        optimizer.backward(case.loss())
        norm = hs.clip_grad_norm_(case.model.parameters(), 1e-3)
        optimizer.step()
        optimizer.zero_grad()
        return float(norm)

    case, optimizer, _ = started(dtype=torch.bfloat16, lr=1e-6)
    norm = clipped_step()
    assert optimizer.report.grad_norm == pytest.approx(1e-3, rel=0.01)
    assert optimizer.metrics()["grad_norm"] == pytest.approx(norm, rel=0.01)
    case.edit_output(lambda y: y + (y - y.detach()) * 1e9)
    with pytest.raises(hs.TrainingCollapsed) as caught:
        [clipped_step() for _ in range(60)]
    assert caught.value.diagnosis.cause == "gradient-explosion"


@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_scale_that_is_too_high_is_found_and_warned_of_if_it_cannot_fall(is_stuck, caplog):
    model = torch.nn.Linear(4, 1).half()
    scaler = hs.LossScaler(1024, min_scale=1024 if is_stuck else 1)
    optimizer = hs.AdamW(model.parameters(), scaler=scaler)
    doctor = hs.Doctor(model, optimizer)
    for weight in [1] * 3 + [-512] * 3:  # One gradient of -inf must not be taken for a mask.
        optimizer.backward(model(torch.ones(1, 4).half()).float().sum() * weight)
        optimizer.step()
        optimizer.zero_grad()
    assert doctor.finding.cause == "scale-too-high"
    assert ("scale-too-high" in caplog.text) == is_stuck


def test_a_run_whose_scale_settles_again_goes_on():
    case, optimizer, doctor = started()
    case.weight = 200
    for _ in range(30):
        step(case, optimizer)
    assert not optimizer.report.skipped
    assert doctor.finding is not None
    assert not any(module._forward_hooks for module in case.model.modules())


def loss_in_fp16(case):
    """Its loss function makes NaN of an overflow, since it works in the model's format."""
    logits = case.model(case.features).flatten(0, 1)
    return case.weight * torch.nn.functional.cross_entropy(logits, torch.arange(24) % 12).float()


@pytest.mark.parametrize("loss_of", [Case.loss, loss_in_fp16])
def test_a_huge_finite_loss_is_left_to_find_its_scale(loss_of):
    case = build("mlp")
    case.weight = 2.0**30
    optimizer = hs.AdamW(case.model.parameters())
    doctor = hs.Doctor(case.model, optimizer)
    for _ in range(40):
        optimizer.backward(loss_of(case))
        optimizer.multiply_grads(1 / case.weight)
        optimizer.step()
        optimizer.zero_grad()
    assert not optimizer.report.skipped
    assert doctor.finding.cause != "invalid-operation"
    assert "sample size" in doctor.finding.advice


@pytest.mark.parametrize(
    ("loss_of", "cause"),
    [
        (lambda case: loss_in_fp16(case) * 1e20, "gradient-explosion"),
        (lambda case: (case.model(case.features) * 0).abs().sqrt().sum() + 3, "invalid-operation"),
    ],
)
def test_a_finite_loss_that_no_scale_suits_is_stopped_with_its_cause(loss_of, cause):
    case, optimizer, _ = started()
    case.loss = lambda: loss_of(Case(case.model, case.features, "", ""))
    optimizer.scaler.load_state_dict(optimizer.scaler.state_dict() | {"scale": 4.0})
    error, taken = until_collapse(case, optimizer)
    assert error.diagnosis.cause == cause
    assert taken <= 20


def test_a_loop_that_ends_while_traced_leaves_nothing_on():
    case, optimizer, _ = started()
    case.weight = math.nan
    for _ in range(3):
        step(case, optimizer)
    optimizer.backward(case.loss())
    assert not _get_current_dispatch_mode_stack()
    del optimizer
    gc.collect()
    assert not any(module._forward_hooks for module in case.model.modules())


def test_a_stock_optimizer_is_refused():
    model = build("mlp").model
    with pytest.raises(TypeError, match="needs a halfstep optimizer"):
        hs.Doctor(model, torch.optim.SGD(model.parameters()))


def spoil_after(optimizer, steps, case):
    def hook(*_):
        if optimizer.report.step == steps:
            case.edit_output(lambda y: (y * 0).sqrt())

    optimizer.register_step_post_hook(hook)


def test_the_place_is_found_under_trainer_though_it_clips(tmp_path):
    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = case.model

        def forward(self, features):
            return {"loss": self.net(features).square().mean()}

    case = build("gpt2", torch.float32)
    model = Wrapped()
    optimizer = hs.AdamW(model.parameters())
    hs.Doctor(model, optimizer)
    spoil_after(optimizer, 2, case)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=20, max_grad_norm=1.0, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"features": row} for row in case.features]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None)
    )
    with pytest.raises(hs.TrainingCollapsed, match="since update 2") as caught:
        trainer.train()
    diagnosis = caught.value.diagnosis
    assert (diagnosis.cause, diagnosis.where) == ("invalid-operation", f"net.{case.inner}")


@pytest.mark.filterwarnings("ignore")
def test_the_place_is_found_under_lightning_though_it_clips():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = case.model

        def training_step(self, features):
            return self.net(features).square().mean()

        def configure_optimizers(self):
            optimizer = hs.AdamW(self.parameters())
            hs.Doctor(self, optimizer)
            spoil_after(optimizer, 2, case)
            return optimizer

    case = build("mlp", torch.float32)
    trainer = lightning.Trainer(
        max_steps=20, gradient_clip_val=1.0, barebones=True, accelerator="cpu"
    )
    with pytest.raises(hs.TrainingCollapsed, match="since update 2") as caught:
        trainer.fit(Module(), torch.utils.data.DataLoader(case.features))
    diagnosis = caught.value.diagnosis
    assert (diagnosis.cause, diagnosis.where) == ("invalid-operation", "net.2")
