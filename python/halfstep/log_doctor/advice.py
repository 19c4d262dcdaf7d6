"""What a verdict means, and what to try in each trainer's own terms."""

import math
from dataclasses import dataclass

from halfstep.log_doctor.findings import Findings

MEANINGS = {
    "healthy": "Nothing in this log shows a numerical problem.",
    "diverged": "The loss or the gradient norm blew up over several steps.",
    "collapse": "Overflows follow one another with no recovery, so the model has stopped learning.",
    "low-scale": "The run goes on, but its loss scale stays below 1.",
    "nan-loss": "The loss became NaN and stayed so, with no sign of a loss scaler reacting.",
    "skipping": "The run goes on, but a lasting share of its steps is skipped.",
    "unclear": "The log does not show that the run is healthy, though it proves no failure.",
}

BEYOND_THE_LOG = (
    "A log seldom tells a forward overflow from a backward one, or names the layer. "
    "halfstep.torch.diagnose(model, closure) runs one batch and names both."
)
_NARROW_FORMAT = "If the run is fp16, try bf16. In fp16 a value over 65,504 overflows."
_LOST_EPS = (
    "If the weights are fp16, Adam's eps of 1e-8 rounds to 0, and its first updates give NaN. Keep "
    "them in fp32, or use halfstep's optimizers."
)


@dataclass(frozen=True)
class _Remedies:
    name: str
    lower_lr: str = ""  # most trainers restore a checkpoint's lr over the one that is asked for
    bf16: str = ""
    lower_floor: str = ""
    find_nan: str = ""
    slower_growth: str = ""


_REMEDIES = {
    "fairseq": _Remedies(
        "fairseq",
        "lower --lr, and resume with --restore-file and --reset-lr-scheduler",
        "with fairseq-hydra-train, set common.bf16=true common.fp16=false (--bf16 is for TPUs)",
        "lower --min-loss-scale",
        "read the 'detected in output of' lines that it prints when it reruns the batch",
        "raise --fp16-scale-window",
    ),
    "deepspeed": _Remedies(
        "DeepSpeed",
        "lower optimizer.params.lr and, with a warmup scheduler, scheduler.params.warmup_max_lr, "
        "which overrides it; then call load_checkpoint with load_module_only=True, or the "
        "checkpoint's lr can return; the moments start again",
        'set "bf16": {"enabled": true} in place of "fp16"',
        slower_growth="raise fp16.loss_scale_window",
    ),
    "megatron": _Remedies(
        "Megatron-LM",
        "lower --lr, and resume with --load and --no-load-optim; the moments and the warmup start "
        "again (--override-opt_param-scheduler keeps them, but recent versions then restore the "
        "old lr)",
        "use --bf16 in place of --fp16",
        "lower --min-loss-scale",
        slower_growth="raise --loss-scale-window",
    ),
    "apex": _Remedies(
        "apex", bf16='try opt_level="O0": if that trains, the cause is the range of fp16'
    ),
    "huggingface": _Remedies(
        "Trainer",
        "lower learning_rate, and pass resume_from_checkpoint a copy of the checkpoint without its "
        "optimizer.pt and scheduler.pt, or their lr wins; the moments and the warmup start again",
        "use bf16=True in place of fp16=True",
        find_nan='set logging_nan_inf_filter=False and debug="underflow_overflow"',
    ),
    "lightning": _Remedies(
        "Lightning",
        "lower the lr in configure_optimizers, load the weights with load_from_checkpoint, and "
        "call fit without ckpt_path, which would restore the old lr",
        'use Trainer(precision="bf16-mixed")',
        find_nan="use Trainer(detect_anomaly=True)",
    ),
    "halfstep": _Remedies(
        "halfstep",
        "attach hs.Recovery(opt, model), which rolls back and cuts the learning rate",
        lower_floor="pass sample_size to opt.backward if the loss is a sum",
        find_nan="attach hs.Doctor(model, opt), which names the first operation at fault",
        slower_growth="pass scaler=hs.LossScaler(growth_interval=...) with a longer interval",
    ),
}
# Their logs show a loss scale whenever there is one.
_SHOW_THEIR_SCALE = {"fairseq", "megatron", "halfstep"}


def _trained_first(findings: Findings) -> bool:
    """Whether the log shows a good step before the first bad one."""
    first_bad = findings.diagnosis.first_bad_step or 0
    return any(
        record.step is not None
        and (record.step < first_bad or (record.step == first_bad > 100 and bool(record.skipped)))
        and math.isfinite(record.loss or 0)
        for record in findings.series
    )


def _may_have_lost_eps(findings: Findings) -> bool:
    """It fails at once. The other trainers update fp32 copies of the weights."""
    first_bad = findings.diagnosis.first_bad_step or 0
    earlier = sum((record.step or 0) < first_bad for record in findings.series)
    return {*findings.trainers} <= {"huggingface", "lightning"} and (earlier < 3 or first_bad < 20)


def trainer_advice(findings: Findings) -> list[str]:
    verdict = findings.diagnosis.verdict
    has_scale = any(record.loss_scale is not None for record in findings.series)
    may_be_fp16 = has_scale or not _SHOW_THEIR_SCALE.intersection(findings.trainers)
    advice = [_NARROW_FORMAT] if verdict == "nan-loss" and not findings.trainers else []
    if verdict == "nan-loss" and _may_have_lost_eps(findings):
        advice.append(_LOST_EPS)
    for trainer in filter(None, map(_REMEDIES.get, findings.trainers)):
        bf16 = trainer.bf16 if may_be_fp16 else ""
        bf16 = bf16 if has_scale or not bf16 else f"if the run is fp16, {bf16}"
        # These two run on DeepSpeed, and set its lr and its precision themselves.
        if trainer.name == "DeepSpeed" and {"huggingface", "megatron"} & {*findings.trainers}:
            continue
        remedies = {
            "diverged": [trainer.lower_lr],
            "collapse": [trainer.lower_lr if _trained_first(findings) else trainer.find_nan, bf16],
            "nan-loss": [trainer.find_nan, bf16],
            "low-scale": [trainer.lower_floor, bf16],
            "skipping": [trainer.slower_growth if has_scale else "", bf16],
        }.get(verdict, [])
        advice += [f"In {trainer.name}: {remedy}." for remedy in remedies if remedy]
    return advice
