import io
import itertools
import json
import math
import pickle
import sys

import pytest
import torch

import halfstep.torch as hs
from support.mishaps import disk_full_after
from support.small_models import Case, assert_same, build, everything, step


def started(family="convolutional", dtype=torch.float16, steps=22, options=None, **settings):
    case = build(family, dtype)
    optimizer = hs.AdamW(case.model.parameters(), scaler=hs.LossScaler(1024), **options or {})
    recovery = hs.Recovery(optimizer, case.model, **{"interval": 5, "ramp": 8, **settings})
    states = [state(case, optimizer)]
    for _ in range(steps):
        step(case, optimizer)
        states.append(state(case, optimizer))
    return case, optimizer, recovery, states


def state(case, optimizer):
    whole = everything(case.model, optimizer)
    return whole["model"], whole["optimizer"]["state"], optimizer.scaler.state_dict()


def go_bad(case, optimizer):
    """A step on a model that no batch can excuse."""
    next(case.model.parameters()).data.view(-1)[0] = math.nan
    step(case, optimizer)


def overflow(case):
    """Finite weights, with which every forward pass in fp16 overflows."""
    for p in case.model.parameters():
        p.data.fill_(6e4)


@pytest.mark.parametrize(
    ("dtype", "options", "host"),
    [
        (torch.float16, {}, False),
        (torch.bfloat16, {"moments": "bf16"}, True),
        (torch.float32, {"amsgrad": True}, "folder"),
    ],
)
def test_a_nan_weight_restores_every_bit_of_a_proven_state(dtype, options, host, caplog, tmp_path):
    where = {"folder": tmp_path / "copies"} if host == "folder" else {"offload": host}
    case, optimizer, recovery, states = started(dtype=dtype, options=options, **where)
    go_bad(case, optimizer)
    assert_same(state(case, optimizer), states[15])  # that of step 20 has not proved itself yet
    assert (recovery.rollbacks, recovery.lr_factor) == (1, 0.25)
    assert "a weight was NaN. Rolled back to the state after step 15" in caplog.text


@pytest.mark.parametrize(("limit", "bad_steps"), [(50, 9), (3, 3)])
def test_skips_roll_back_after_nine_or_at_the_optimizers_limit(limit, bad_steps):
    case, optimizer, recovery, states = started(options={"max_consecutive_skips": limit})
    overflow(case)
    for _ in range(bad_steps):
        assert recovery.rollbacks == 0
        step(case, optimizer)
    assert_same(state(case, optimizer), states[15])
    step(case, optimizer)
    assert (recovery.rollbacks, optimizer.report.skipped) == (1, False)


def test_a_lasting_leap_in_the_loss_rolls_back():
    case, optimizer, recovery, states = started()
    case.model[5].bias.data[0] = 50
    for _ in range(9):
        step(case, optimizer)
    assert_same(state(case, optimizer), states[15])
    step(case, optimizer)
    assert recovery.lr_factor < 0.5


@pytest.mark.parametrize(("top", "rolls_back"), [(25, False), (60, True)])
def test_a_smooth_swing_of_the_loss_gets_longer_to_pass(top, rolls_back, caplog):
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = hs.AdamW([weight], lr=1e-6)
    hs.Recovery(optimizer, interval=5)
    rise = [1.0 + 0.4 * n for n in range(1, 7)]
    for loss in [1.0] * 80 + rise + rise[-1:] * top + rise[::-1] + [1.0] * 5:
        optimizer.backward(weight.sum() + loss)
        optimizer.step()
        optimizer.zero_grad()
    assert ("(45 bad steps in a row). Rolled back" in caplog.text) == rolls_back
    assert ("Rolled back" in caplog.text) == rolls_back


def test_a_lasting_leap_in_the_norm_rolls_back_where_the_loss_is_not_seen():
    case, optimizer, recovery, _ = started("mlp", torch.float32)
    case.model[4].weight.data *= 1e3
    for _ in range(10):
        case.loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert recovery.rollbacks == 1
    assert case.loss() < 3


def test_a_bad_batch_that_tests_the_rollback_only_delays_it():
    case, optimizer, recovery, _ = started()
    overflow(case)
    for index in range(25):
        case.weight = math.nan if index == 9 else 1
        step(case, optimizer)
    assert (recovery.rollbacks, optimizer.report.skipped) == (1, False)


def test_a_restored_scale_that_overflows_does_not_undo_the_rollback():
    case, optimizer, recovery, _ = started()
    overflow(case)
    for _ in range(9):
        step(case, optimizer)
    optimizer.scaler.load_state_dict(hs.LossScaler(2.0**19).state_dict())
    step(case, optimizer)
    assert optimizer.report.skipped
    for _ in range(3):
        step(case, optimizer)
    assert (recovery.rollbacks, optimizer.report.skipped) == (1, False)


def test_a_doctor_does_not_stop_a_run_that_is_about_to_be_rolled_back():
    case, optimizer, recovery, _ = started()
    doctor = hs.Doctor(optimizer, case.model, patience=2)
    overflow(case)
    for _ in range(12):
        step(case, optimizer)
    assert (recovery.rollbacks, doctor.finding.cause) == (1, "forward-overflow")


def test_a_doctor_stops_a_run_that_a_rollback_did_not_help():
    case, optimizer, _, _ = started()
    hs.Doctor(case.model, optimizer, patience=2)
    case.edit_output(lambda y: y * 6e4 * 6e4)
    with pytest.raises(hs.TrainingCollapsed, match="forward-overflow"):
        [step(case, optimizer) for _ in range(12)]


@pytest.mark.parametrize("rule", [hs.Prodigy, hs.AdamWScheduleFree, hs.Adafactor, hs.Lamb])
def test_every_rollback_restores_a_rules_own_state_and_the_average(rule):
    case = build("mlp", torch.float32)
    optimizer = rule(case.model.parameters(), ema=0.9)
    getattr(optimizer, "train", lambda: None)()

    def whole():
        saved = everything(case.model, optimizer)
        del saved["optimizer"]["param_groups"][0]["halfstep"]  # which counts the steps
        return saved

    for _ in range(3):
        step(case, optimizer)
    trusted = whole()
    hs.Recovery(optimizer, case.model)
    for _ in range(2):
        for _ in range(5):
            step(case, optimizer)
        go_bad(case, optimizer)
        assert_same(whole(), trusted)


@pytest.mark.parametrize("steps", [1, 12])
def test_released_gradients_do_not_put_the_first_update_beyond_a_rollback(steps):
    case, optimizer, _, states = started("mlp", steps=steps, options={"release_grads": True})
    go_bad(case, optimizer)
    assert_same(state(case, optimizer)[:2], states[0 if steps == 1 else 5][:2])


def test_the_model_may_come_first():
    case = build("convolutional")
    optimizer = hs.AdamW(case.model.parameters(), scaler=None)
    recovery = hs.Recovery(case.model, optimizer)
    step(case, optimizer)
    go_bad(case, optimizer)
    assert recovery.rollbacks == 1
    assert case.model[1].running_mean.isfinite().all()


def test_the_cut_multiplies_the_scheduled_lr_and_ramps_back_to_it():
    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer = hs.SGD([weight], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    hs.Recovery(optimizer, ramp=2)
    moves = []
    for damage in (0, math.nan, 0, 0, 0, 0):
        before = weight.item()
        weight.data += damage
        optimizer.backward(weight.square() * 0 + weight + 100)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        moves.append(before - weight.item())
    assert moves == pytest.approx([1, -1, 0.25 * 0.9**2, 0.5 * 0.9**3, 0.9**4, 0.9**5])


def test_an_lr_whose_return_breaks_the_model_again_stays_cut():
    """Gradient descent on w² / 2 diverges at any lr above 2."""

    def start():
        weight = torch.nn.Parameter(torch.ones(()))
        optimizer = hs.SGD([weight], lr=4.0)
        return optimizer, hs.Recovery(optimizer, interval=5, ramp=40)

    def train(optimizer, steps):
        (weight,) = optimizer.param_groups[0]["params"]
        for index in range(steps):
            optimizer.backward((weight - 0.1 * math.sin(index)).square() / 2 + 1)
            optimizer.step()
            optimizer.zero_grad()

    optimizer, recovery = start()
    train(optimizer, 100)
    held = recovery.lr_factor
    assert (recovery.rollbacks, 4 * held < 2) == (2, True)
    resumed, recovery = start()
    resumed.load_state_dict(optimizer.state_dict())
    train(resumed, 150)
    assert (recovery.rollbacks, recovery.lr_factor) == (2, held)

    resumed.param_groups[0]["params"][0].data.fill_(math.nan)  # a mishap, long after
    train(resumed, 1)
    assert recovery.lr_factor == held / 4
    train(resumed, 40)
    assert recovery.lr_factor == held


def test_rollbacks_to_one_state_only_deepen_the_ramp():
    case, optimizer, recovery, _ = started("mlp")
    for _ in range(2):
        go_bad(case, optimizer)
        step(case, optimizer)
    for _ in range(16):
        step(case, optimizer)
    assert (recovery.rollbacks, recovery.lr_factor) == (2, 1)


def test_a_full_disk_leaves_the_run_going_and_the_older_copy_trusted(tmp_path, caplog):
    case, optimizer, recovery, states = started("mlp", steps=5, folder=tmp_path)
    with disk_full_after(100):
        for _ in range(15):
            step(case, optimizer)
    assert "could not copy step 20" in caplog.text
    go_bad(case, optimizer)
    assert_same(state(case, optimizer), states[5])
    assert (recovery.rollbacks, list(tmp_path.iterdir())) == (1, [])


def test_a_folder_that_cannot_be_written_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        started(steps=0, folder=tmp_path / "file")


def test_the_scale_of_a_grad_scaler_goes_back_too():
    case, scaler = build("mlp"), hs.GradScaler(init_scale=1024)
    optimizer = hs.AdamW(case.model.parameters())
    recovery = hs.Recovery(optimizer)
    for index in range(2 + 9):
        if index == 2:
            overflow(case)
        scaler.scale(case.loss()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert (recovery.rollbacks, scaler.get_scale()) == (1, 1024)


@pytest.mark.parametrize("nan", [True, False])
def test_it_gives_up_after_the_stated_number_with_good_weights_in_place(nan):
    case, optimizer, recovery, states = started(max_rollbacks=2)

    def fail_and_go_on():
        (go_bad(case, optimizer) if nan else overflow(case))
        step(case, optimizer)
        while optimizer.report.skipped:
            step(case, optimizer)

    fail_and_go_on()
    fail_and_go_on()
    with pytest.raises(hs.TrainingCollapsed, match="gave up after 2 rollbacks") as caught:
        fail_and_go_on()
    assert (caught.value.diagnosis.verdict != "healthy", recovery.rollbacks) == (True, 2)
    assert_same(state(case, optimizer)[:2], states[15][:2])


def test_rollbacks_far_apart_do_not_add_up():
    case, optimizer, recovery, _ = started("mlp", max_rollbacks=1)
    for _ in range(3):
        go_bad(case, optimizer)
        for _ in range(16):
            step(case, optimizer)
    assert recovery.rollbacks == 3


@pytest.mark.parametrize("attach_first", [True, False])
def test_a_checkpoint_in_the_middle_of_a_ramp_resumes_to_the_same_bits(attach_first):
    case, optimizer, _, _ = started("mlp")
    go_bad(case, optimizer)
    step(case, optimizer)
    file = io.BytesIO()
    torch.save((case.model.state_dict(), optimizer.state_dict()), file)
    saved = state(case, optimizer)

    resumed = build("mlp")
    twin = hs.AdamW(resumed.model.parameters())
    recovery = hs.Recovery(twin, interval=50) if attach_first else None
    weights, optimizer_state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.model.load_state_dict(weights)
    twin.load_state_dict(optimizer_state)
    recovery = recovery or hs.Recovery(twin, interval=50)
    for _ in range(10):
        step(case, optimizer)
        step(resumed, twin)
    assert_same(state(resumed, twin), state(case, optimizer))
    assert (recovery.rollbacks, recovery.lr_factor) == (1, 1)
    go_bad(resumed, twin)
    assert_same(state(resumed, twin)[:2], saved[:2])


def test_resumed_without_a_recovery_the_ramp_runs_to_its_end():
    case, optimizer, _, _ = started("mlp", torch.float32)
    go_bad(case, optimizer)
    run = optimizer.state_dict()["param_groups"][0]["halfstep"]
    weight = torch.nn.Parameter(torch.zeros(()))
    resumed = hs.SGD([weight], lr=1.0)
    saved = resumed.state_dict()
    saved["param_groups"][0]["halfstep"] = json.dumps(json.loads(run) | {"tallies": []})
    resumed.load_state_dict(saved)
    for left in (8, 7, 6, 5, 4, 3, 2, 1, 0, 0):
        weight.data.zero_()
        weight.grad = torch.ones(())
        resumed.step()
        assert -weight.item() == pytest.approx(0.25 ** (left / 8))


@pytest.mark.parametrize("part", ["model", "layer", "unknown model"])
def test_a_rollback_never_goes_back_past_a_load(part):
    case = build("mlp", torch.float32)
    optimizer = hs.AdamW(case.model.parameters())
    recovery = hs.Recovery(optimizer, None if part == "unknown model" else case.model)
    for _ in range(5):
        step(case, optimizer)
    module = case.model[2] if part == "layer" else case.model
    module.load_state_dict({name: torch.randn_like(v) for name, v in module.state_dict().items()})
    loaded = state(case, optimizer)
    for _ in range(60):
        step(case, optimizer)
    go_bad(case, optimizer)
    assert recovery.rollbacks == 1
    assert_same(state(case, optimizer), loaded)


def test_clamping_in_every_step_is_not_taken_for_a_load():
    case = build("mlp", torch.float32)
    optimizer = hs.AdamW(case.model.parameters())
    recovery = hs.Recovery(optimizer)
    for train in [step] * 5 + [go_bad]:
        with torch.no_grad():
            [p.clamp_(-1, 1) for p in case.model.parameters()]
        train(case, optimizer)
    assert recovery.rollbacks == 1


def test_a_pickled_model_does_not_take_the_recovery_with_it():
    case, _, _, states = started(steps=1)
    pickled = pickle.dumps(case.model)
    assert b"halfstep.torch" not in pickled
    pickle.loads(pickled).load_state_dict(states[0][0])


@pytest.mark.parametrize("setting", [{"lr_cut": 0}, {"interval": 0}, {"max_rollbacks": -1}])
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        started(steps=0, **setting)


@pytest.mark.parametrize("leap", [1, 8])
def test_a_deferred_sample_size_divides_the_loss_too(leap):
    case, optimizer, recovery, _ = started("mlp")
    for _ in range(9):
        for _ in range(8):
            optimizer.backward(case.loss() * leap)
        optimizer.multiply_grads(1 / 8)
        optimizer.step()
        optimizer.zero_grad()
    assert recovery.rollbacks == (leap > 1)


def test_a_batch_that_the_loop_drops_does_not_count():
    case, optimizer, recovery, _ = started("mlp")
    for _ in range(9):
        optimizer.backward(case.loss() * math.nan)
        optimizer.zero_grad()
        step(case, optimizer)
    assert recovery.rollbacks == 0


def test_a_rollback_past_a_cast_keeps_the_new_type():
    case, optimizer, recovery, states = started()
    optimizer.cast_(case.model, torch.bfloat16)
    case.features = case.features.bfloat16()
    go_bad(case, optimizer)
    types = {k: v.dtype for k, v in case.model.state_dict().items()}
    assert types["0.weight"] == torch.bfloat16
    expected = {k: v.to(types[k]) for k, v in states[15][0].items()}
    torch.testing.assert_close(dict(case.model.state_dict()), expected, rtol=0, atol=0)
    step(case, optimizer)
    assert (recovery.rollbacks, optimizer.report.skipped) == (1, False)


def at_line(number, error):
    """A trace function that raises before that line of Recovery's work, and counts the lines."""
    lines = itertools.count()

    def trace(frame, event, _):
        if (
            "/torch/diagnosis/" not in frame.f_code.co_filename
            or frame.f_code.co_filename == __file__
        ):
            return None
        if event == "line" and next(lines) == number:
            raise error
        return trace

    return trace


def test_a_rollback_is_whole_or_not_begun_wherever_it_is_interrupted():
    def about_to_roll_back():
        torch.manual_seed(0)
        model = torch.nn.BatchNorm1d(6).half()
        case = Case(model, torch.randn(2, 6, 12).half(), "", "")
        optimizer = hs.AdamW(model.parameters(), scaler=hs.LossScaler(8), max_consecutive_skips=1)
        recovery = hs.Recovery(optimizer, model)
        step(case, optimizer)
        optimizer.backward(case.loss() * math.nan)
        return lambda: (state(case, optimizer), recovery.rollbacks, recovery.lr_factor), optimizer

    outcomes = []
    for number in itertools.count():
        seen, optimizer = about_to_roll_back()
        tracer = sys.gettrace()
        sys.settrace(at_line(number, MemoryError if number % 2 else KeyboardInterrupt))
        try:
            with torch._C._EnableTorchFunction():  # The error may skip a block's exit.
                optimizer.step()
            break
        except (KeyboardInterrupt, MemoryError):
            sys.settrace(tracer)
            outcomes.append(seen())
        finally:
            sys.settrace(tracer)
    whole, before = seen(), about_to_roll_back()[0]()
    assert {rollbacks for _, rollbacks, _ in outcomes} == {0, 1}
    for outcome in outcomes:
        if outcome[1]:
            assert_same(outcome, whole)
        else:  # The step itself, once it has been skipped, has halved the scale.
            assert_same((outcome[0][:2], outcome[2]), (before[0][:2], 1.0))
