"""One mechanism reads every way of printing a step and a loss. The lines are written for here."""

import math

import pytest

from support.logs.reading import column, outcome, read

LOSSES = [2.5, 2.4, 2.45, math.nan, math.nan]
BY_STEP = [
    "iter {step}: loss {loss}, time 12.1ms",
    "[3/300][{step}/1251] eta 0:08:57 lr 0.0001 loss {loss} (6.1) grad_norm 2.0 (inf)",
    "Epoch [1][{step}/5808]\tlr: 1e-02, eta: 5:02:49, loss_cls: 0.8, loss: {loss}",
    "08/03 22:09:24 - INFO - Epoch(train) [1][ {step}/2931]  time: 0.05  loss: {loss}",
    "Train: 0 [ {step}/1251 (  4%)]  Loss: {loss} (6.93)  Time: 0.5s",
    "[1,  {step}] loss: {loss}",
    "loss: {loss}  [ {step}/60000]",
    "Steps:  7%|# | {step}/900 [00:10<10:00, 1.2it/s, loss={loss}, lr=1e-6]",
    "Epoch 1 loss: {loss}:  10%|3  | {step}/500 [00:01<00:09, 9it/s]",
    "[step] {step} [loss] {loss} [lr] 0.001",
    "Loss after {step} iterations: {loss}",
    "Average loss over {step} mini-batches = {loss}, test loss after {step} steps: 0.1",
    "Train loss after {step} training examples is {loss}",
    "loss at {step}: {loss}",
    "Loss {step}: {loss}",
    "Loss\u00a0after\u00a0{step}\u00a0steps:\u00a0{loss}",
    "Cost after iteration {step}: {loss}",
    "Iter-{step}; loss \u2192 {loss}",
    "step {step} loss ...... {loss}",
    "[Epoch 0/200] [Batch {step}/938] [loss: {loss}]",
    "Step[{step}/1000] Loss[{loss}]",
    "2epoch:train:1-{step}batch: iter_time=3.1e-04, loss={loss}, loss_att=124.0",
    "Average loss at step {step}: {loss}",
    "After {step} training steps, loss is {loss}",
    "step {step} loss tensor({loss}, device='cuda:0')",
    "[ep0 it{step}/313]  L: {loss}  Acc: 0.00",
    "(epoch: 1, iters: {step}, time: 0.3) D_A: 0.0 G_GAN: {loss} cycle: 9.0",
    "Ep. 1 : Up. {step} : Sen. 12,800 : Cost {loss} : Time 7.2s",
    " {step}: {loss}, {loss} avg loss, 0.001 rate, 3.1 seconds, 640 images",
    "{step}, 1.87: {loss}, {loss} avg, 0.001 rate, 3.1 seconds, 640 images",
    "0|job | {step}: {loss}, {loss} avg, 0.001 rate",
    "Epoch[0] Batch [{step}]\tSpeed: 222.6 samples/sec\tlossvalue={loss}",
    "Train loss {step} {loss} Grad Norm 1.2 2.31s/it",
    "{step} [D loss: {loss}, acc.: 50.00%] [G loss: 0.0]",
    "loss at iter {step}:{loss}",
    "runtime.step={step}, loss.cls_loss={loss}",
    "epoch   iteration   main/loss   validation/main/loss   acc\n1   {step}   {loss}       0.5",
    "s:{step} trl:{loss} lr:0.0006 norm:1.2",
    "[step={step}/1000]\n    train/CrossEntropyLoss={loss}",
    "step {step} box_loss 0.0 cls_loss {loss}",
    '{{\n  "loss": "{loss}",\n  "step": {step}\n}},',
    '{{"loss": "{loss}", "global_step/max_steps": "{step}/900"}}',
    "{step}: loss={loss}",
    "[{step}]\ttrain-rmse:{loss}\tvalid-rmse:3.2",
    "  7: step {step} loss {loss}",
    "{step} | loss {loss} | lr 3.0e-04 | 389.8ms",
    "I0311 09:16:35.489 1402 writer.py:48] [{step}] rate=3.2, train_loss={loss}",
    "[{step} | 60.42] loss={loss} avg=2.29",
    "TRAIN Batch 0/{step} loss {loss} rank 0",
    "iter {step} step 1: loss {loss}",
    "Train:  1/80 (  1%) [ {step}/500 ( 10%)]  Loss: {loss}",
    "focal_loss.py:53 step {step} losses/total_loss: {loss} losses/value_loss: 7.6",
    "step {step} TrainLossPerSample = {loss}; SamplesSeen = 2560",
    "step {step} loss: x 0.3, y 0.2, total {loss}",
    "[32mINFO[0m - [1mstep {step} | loss [36m{loss}[0m",
    " [===> {step}/391 ....]  Step: 52ms | Loss: {loss} | Acc: 41.0% (49/120)",
    "step {step} | train:\n{{'box_loss': 0.1,\n 'total_loss': {loss},\n 'lr': 0.01}}",
    "-----------\n| loss | {loss} |\n| step | {step} |\n| eval/ |  |\n| loss | 9 |\n-----------",
]
BY_EPOCH = [
    "Epoch {step}/90\n469/469 [======] - 5s 3ms/step - loss: {loss} - val_loss: 9.0",
    "Epoch {step}: train_loss={loss} val_loss=9",
    "Epoch: {step}, Steps: 9 | Train Loss: {loss}",
    "-- Epoch {step}\nTraining RMSE: {loss}",
    "  Epoch  GPU_mem  box_loss  cls_loss  Size\n  {step}/90  2.6G  0.0  {loss}  640: 100%|#| 7/7\n"
    "  Class  Images  P  R\n  all  14  0  0",
]


def log_of(line, losses=LOSSES):
    return "".join(line.format(step=10 * n, loss=loss) + "\n" for n, loss in enumerate(losses, 1))


@pytest.mark.parametrize("line", BY_STEP + BY_EPOCH)
def test_the_step_and_the_loss_are_found(line):
    findings = read(log_of(line))
    assert column(findings, "step") == [10, 20, 30, 40, 50]
    assert column(findings, "loss") == pytest.approx(LOSSES, nan_ok=True)
    assert (findings.diagnosis.verdict, findings.diagnosis.first_bad_step) == ("nan-loss", 40)
    assert (findings.loss_lines.used, findings.loss_lines.passed_over) == (5, 0)
    assert outcome(log_of(line, LOSSES[:3])) == ("healthy", None)


@pytest.mark.parametrize("header", ["Step\tTraining Loss", "Step   Training Loss"])
def test_a_name_may_stand_in_a_header(header):
    separator = header[4]
    assert outcome(f"starting\n{header}\n" + log_of(f"{{step}}{separator}{{loss}}")) == (
        "nan-loss",
        40,
    )


@pytest.mark.parametrize("nan", ["1.#QNAN", "-1.#IND00", "1.#INF", "-nan(ind)", "nanxxx"])
def test_a_nan_may_be_spelled_otherwise(nan):
    assert outcome(log_of("iter {step}, loss = {loss}", [2.5, 2.4, nan, nan])) == ("nan-loss", 30)


@pytest.mark.parametrize("log", ["step 1 ppl 20.0\n  eval: ppl 90.0\n", "step,perplexity\n1,20\n"])
def test_a_perplexity_stands_for_its_logarithm(log):
    assert column(read(log), "loss") == pytest.approx([math.log(20)])


def test_a_short_name_is_a_loss_only_beside_a_counter_and_where_there_is_no_other():
    log = "L: 12\nL: 24\nL: 96\n" + log_of("step {step} L 9 G_A 7 loss {loss}", [2.5, 2.4])
    findings = read(log)
    assert (findings.diagnosis.verdict, column(findings, "loss")) == ("healthy", [2.5, 2.4])


@pytest.mark.parametrize("million", ["1e+06", "1,000,000", "1000k", "1.0M"])
def test_a_step_may_be_rounded_or_grouped(million):
    findings = read(f"step 999900 loss 2.0\nstep {million} loss 2.1\n")
    assert column(findings, "step") == [999_900, 1_000_000]


@pytest.mark.parametrize("line", ["it {step} | q {loss}", "[{step}/90] valid [q]: {loss}"])
def test_a_given_name_is_found_on_any_line(line):
    assert outcome(log_of(line), loss="q") == ("nan-loss", 40)


@pytest.mark.parametrize(
    "line",
    [
        "step {step} | q {loss} | acc 0.{step} | time {step}.5",
        "Epoch {step}:g_trn_l={loss},d_trn_l=0.0",
        "[  1]  {step} || B: {loss} | C: 0.0 || ETA: 1:47:05 || timer: 0.{step}",
        "2022-05-08 16:27:05,927 {step} {loss}",
        "{step} 5% (0m 47s) {loss} word",
        "{step}:\tlearn: {loss}\ttotal: 1.2s",
    ],
)
def test_values_beside_a_counter_stand_in_for_a_loss_with_no_name(line):
    overflow = "Gradient overflow. Skipping step, loss scaler 0 reducing loss scale to 32768.0\n"
    for before in ("", overflow):
        findings = read(before + log_of(line))
        assert column(findings, "loss") == pytest.approx(LOSSES, nan_ok=True)
        assert (findings.diagnosis.verdict, findings.diagnosis.first_bad_step) == ("nan-loss", 40)
        assert any(note.startswith("No name means a loss") for note in findings.notes)
    assert outcome(log_of(line, [2.5, 2.4, 2.3])) == ("healthy", None)
    assert outcome(log_of(line, [2.3, 2.4, 2.5])) == ("unclear", None)
    assert outcome(log_of(line, [2.5, 2.4, 2.3, 90.0, 900.0, 9000.0])) == ("diverged", 40)
    assert outcome(log_of(line, [2.3, 2.4, 2.5, 90.0, 900.0, 9000.0])) == ("unclear", 40)


@pytest.mark.parametrize(
    "line", ["{loss}", "tensor({loss}, grad_fn=<Mean>)", "Losses {{'a': {loss}}}"]
)
def test_a_value_that_is_printed_alone_is_taken_for_the_loss(line):
    assert outcome(log_of(line)) == ("nan-loss", 4)
    assert outcome(log_of(line, LOSSES[:3])) == ("healthy", None)


def test_such_values_are_left_alone_where_a_loss_is_named():
    log = log_of("shard {step} ratio {loss}", [0.1, 5.0, 900.0]) + log_of("step {step} loss 2.0")
    assert column(read(log), "loss") == [2.0] * 5


@pytest.mark.parametrize(
    "line",
    [
        "step {step} acc {loss}",
        "Test: [{step}/90] Loss {loss}",
        "Test {step}: q {loss}",
        "{{'ner': {loss}}}",
    ],
)
def test_values_that_are_no_training_loss_are_unclear_and_not_refused(line):
    diagnosis = read(log_of(line, [2.5, 2.4, 2.3])).diagnosis
    assert (diagnosis.verdict, diagnosis.evidence[:7]) == ("unclear", "3 lines")


def test_names_with_spaces_may_be_parted_by_wider_gaps():
    header = "E    #       LOSS TOK2VEC  LOSS NER  ENTS_F  SCORE\n---  ---  ---  ---  ---  ---\n"
    rows = "0 0 0.0 60.0 0.0 0.0\n1 200 90.0 1800.0 61.0 0.6\n3 400 100.0 800.0 75.0 0.7\n"
    findings = read(header + rows)
    assert (column(findings, "step"), column(findings, "loss")) == ([200, 400], [1890, 900])


def test_a_remark_that_points_at_a_line_is_no_part_of_it():
    findings = read("step 1 loss 2.5\nstep 2 loss nan   <-- here, after step 1\n")
    assert (findings.diagnosis.verdict, findings.diagnosis.first_bad_step) == ("nan-loss", 2)


def test_one_shape_of_line_does_not_hide_another():
    summary = "step 30: train loss 2.2, val loss 2.3\nValidation loss: 9.0\n"
    lines = log_of("iter {step}: loss {loss}").splitlines(keepends=True)
    for place in range(4):
        findings = read("".join([*lines[:place], summary, *lines[place:]]))
        assert (findings.diagnosis.verdict, findings.diagnosis.first_bad_step) == ("nan-loss", 40)
        assert (findings.loss_lines.used, findings.loss_lines.validation) == (6, 1)


def test_a_rare_line_that_catches_a_spike_does_not_outrank_those_that_show_it_pass():
    lines = log_of("iter {step}: loss {loss}", [2.0] * 20).splitlines(keepends=True)
    lines.insert(10, "Epoch 1: loss nan\n")
    assert outcome("".join(lines)) == ("healthy", None)


@pytest.mark.parametrize("damaged", ["2\u00b730".encode(), b"2\xb730", b"2.\x0030", b"\xff230"])
def test_a_damaged_number_is_not_read_as_another(damaged):
    findings = read(b"step 1 loss 2.31\nstep 2 loss %s\nstep 3 loss 2.29\n" % damaged)
    assert column(findings, "loss") == [2.31, 2.29]
    assert findings.loss_lines.not_understood == 1
    assert any(note.startswith("Line 2 ") for note in findings.notes)


def test_a_log_that_is_mostly_damaged_is_unclear():
    log = "step 1 loss 2.31\n" + "".join(f"step {n} loss 2\u00b730\n" for n in range(2, 6))
    assert outcome(log) == ("unclear", None)


@pytest.mark.parametrize("quote", ["'", '"'])
def test_only_the_final_summary_of_a_trainer_that_logs_its_runtime_is_passed_over(quote):
    log = log_of("{{'loss': {loss}, 'epoch': 0.{step}, 'train_runtime': {step}}}", [2.5, 2.4])
    log += "{'train_runtime': 21, 'train_loss': 99.0, 'epoch': 0.2}\n"
    assert column(read(log.replace("'", quote)), "loss") == [2.5, 2.4]


def test_settings_and_other_skips_are_not_records():
    noise = (
        "Namespace(batch=16, scale=0.5, loss_scale=0.1, amp=True, resume=False, a=None, b=None)\n"
        "loss_scale: 0.5\naux_loss: 0.4\nSkipping 3 files that are too long\n"
    )
    findings = read(noise + log_of("step {step} loss {loss}", [2.5, 2.4, 2.3]))
    assert (findings.diagnosis.verdict, column(findings, "loss")) == ("healthy", [2.5, 2.4, 2.3])
    assert column(findings, "loss_scale") == column(findings, "skipped") == [None] * 3


@pytest.mark.parametrize("rate", ["5200 steps/s", "5200 steps per second", "5200 iter / sec"])
def test_a_rate_is_not_a_step(rate):
    log = "".join(
        f"iteration {step}/90\nspeed: {rate} (rollout)\nloss: {loss}\n"
        for step, loss in [(7, "0.5"), (8, "nan"), (9, "nan")]
    )
    assert read(log).diagnosis.first_bad_step == 8


@pytest.mark.parametrize("split", ["验证集", "在测试数据上的"])
def test_a_validation_loss_may_be_marked_in_chinese(split):
    log = "".join(f"训练 loss: 1.{n}\n{split} loss: 480.{n}\n" for n in (9, 7, 5))
    assert [record.loss for record in read(log).series] == [1.9, 1.7, 1.5]


@pytest.mark.parametrize("mark", [",", ", ", ";", "\t"])
def test_two_columns_with_no_header_are_the_step_and_the_loss(mark):
    findings = read(f"10{mark}2.5\n20{mark}2.25\n30{mark}nan\n40{mark}nan\n")
    assert [(record.step, record.loss) for record in findings.series[:2]] == [(10, 2.5), (20, 2.25)]
    assert (findings.diagnosis.verdict, findings.diagnosis.first_bad_step) == ("nan-loss", 30)
    assert any("no header" in note for note in findings.notes)


@pytest.mark.parametrize("comma", [",", ", "])
def test_a_skip_is_read_with_or_without_a_space_after_its_comma(comma):
    line = "Found inf or nan{0}current scale is: {1}{0}decrease to: {1}*0.5\n"
    log = "".join(line.format(comma, 2.0**-n) for n in range(6))
    assert read(log).diagnosis.verdict == "collapse"


def test_a_sentence_with_commas_is_no_header_for_the_lines_after_it():
    losses = [f"step {n}, loss {3 - n / 10:.2f}, lr 0.001\n" for n in range(1, 9)]
    sentence = "If it began well, a lower loss scale will not help, so use bf16.\n"
    after = [f"step {n}, loss nan, lr 0.001\n" for n in range(9, 15)]
    assert outcome("".join([*losses, sentence, *after])) == ("nan-loss", 9)


def test_a_value_that_an_underscore_joins_to_its_name_keeps_its_sign():
    findings = read(log_of("step_{step}: loss_{loss}", [-1.5, -1.75, 250.5]))
    assert column(findings, "step") == [10, 20, 30]
    assert column(findings, "loss") == [-1.5, -1.75, 250.5]


@pytest.mark.parametrize("rest", ["loss_2: 7.0", "saved out/loss_9.5.pt", "saved loss_9.25_best"])
def test_digits_in_the_name_of_a_term_or_a_file_are_no_loss(rest):
    findings = read(log_of("iter {step} " + rest + " total_loss {loss}", [2.5, 2.4, 2.3]))
    assert column(findings, "loss") == [2.5, 2.4, 2.3]


def test_the_running_mean_of_a_time_is_not_guessed_to_be_the_loss():
    findings = read(log_of("iter {step} time 0.25 (9.5) energy {loss}", [2.5, 2.4, 2.3]))
    assert column(findings, "loss") == [2.5, 2.4, 2.3]


def test_yolos_rows_need_no_header():
    row = "  {step}/90   2.6G   0.5   {loss}   1.0   199   640: 100%|#| 7/7 [00:30<00:00, 3.2it/s]"
    assert column(read(log_of(row, LOSSES[:2])), "loss") == [4.0, 3.9]
    assert outcome(log_of(row)) == ("nan-loss", 40)
    assert (
        column(read(log_of("{step}/90  1.2G  {loss}  16  224", LOSSES[:2])), "loss") == LOSSES[:2]
    )


def test_a_header_may_have_numbers_in_its_names():
    header = "epoch, train/box_loss, metrics/mAP_0.5:0.95\n"
    assert outcome(header + log_of("{step}, {loss}, 0.1")) == ("nan-loss", 40)


def test_a_validation_loss_stands_in_where_a_run_prints_no_other():
    line = "step:{step}/90 val_loss:{loss}"
    assert outcome(log_of(line)) == ("nan-loss", 40)
    assert outcome(log_of(line, [10.8, 3.9, 3.7, 3.6, 95.0, 99.0, 97.0])) == ("diverged", 50)


def test_a_scale_may_be_given_as_its_logarithm():
    findings = read(log_of("step {step} | loss 0.1 | lg_loss_scale {loss}", [2.0, -1.0, -3.0]))
    assert column(findings, "loss_scale") == [4, 0.5, 0.125]
    assert findings.diagnosis.verdict == "low-scale"


def test_apex_divides_by_zero_once_its_scale_has_vanished():
    skip = "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 4096.0\n"
    error = "ZeroDivisionError: float division by zero\n"
    assert outcome(skip + "...\n" + error)[0] == "collapse"
    assert outcome(log_of("step {step} loss {loss}", LOSSES[:3]) + error) == ("healthy", None)


def test_a_heading_may_mark_the_next_line_as_validation():
    log = "".join(
        f"Epoch {epoch}\n"
        + "".join(f"loss: {2 / (epoch + n / 5):.4f}  [{64 * n}/320]\n" for n in range(5))
        + f"Test Error:\n Accuracy: 41.0%, Avg loss: {epoch**3}.5\n"
        for epoch in range(1, 7)
    )
    findings = read(log)
    assert (findings.diagnosis.verdict, findings.record_count) == ("healthy", 30)
    assert findings.loss_lines.validation == 6


def test_a_guess_takes_a_total_alone_and_no_part_of_the_time():
    log = "".join(
        f"12:00:{n + 10}.5 it {n} total {6 / n:.2f} rec {4 / n:.2f} reg {2 / n:.2f}\n"
        for n in (1, 2, 4, 5)
    )
    assert column(read(log), "loss") == [6, 3, 1.5, 1.2]
    assert column(read(log.replace("total", "aux")), "loss") == pytest.approx([12, 6, 3, 2.4])


@pytest.mark.parametrize(("last", "verdict"), [("nan,nan", "nan-loss"), ("nan,1.1", "healthy")])
def test_a_nan_in_a_table_is_no_value_only_in_a_row_that_is_for_another_metric(last, verdict):
    rows = "".join(f"{n // 4},{1 + 2 / (n + 1)},nan\n" for n in range(22))
    assert outcome(f"epoch,loss,val_loss\n{rows}5,{last}\n")[0] == verdict


@pytest.mark.parametrize(
    ("last", "verdict"),
    [
        ("batch 8 loss 900.0", "unclear"),
        ("batch 8 loss 1.1", "healthy"),
        ("Epoch 1 loss 900.0", "healthy"),
        ("batch 8 test loss 900.0", "healthy"),
    ],
)
def test_a_last_line_of_another_shape_may_show_a_leap(last, verdict):
    log = "".join(f"step {n} loss 1.{9 - n}\n" for n in range(1, 8))
    assert outcome(f"{log}{last}\n")[0] == verdict
