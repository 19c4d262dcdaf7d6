"""What a trainer's lines do not say about themselves. They are read like any others."""

import re
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Trainer:
    name: str
    format: str
    mark: str = ""  # a pattern that its lines, or the names of its columns, match
    counts_updates: bool = False  # its step leaves skips out, so a new one proves an update
    counts_skips_so_far: bool = False
    logs_epoch_means: bool = False  # of the loss and the norm, since the epoch began
    rounds_scale: bool = False  # so that a tiny one prints as 0
    logs_nan_as_zero: bool = False
    omits_nan_loss: bool = False


def _fairseq(style: str, mark: str, old: bool = False) -> Trainer:
    facts = {"counts_updates": True, "rounds_scale": True, "logs_epoch_means": old}
    return Trainer("fairseq", f"fairseq{style}", mark, **facts)


def _hugging_face(format: str, mark: str) -> Trainer:
    # The loss of a policy gradient really is 0 at times.
    return Trainer("huggingface", format, rf"\A(?!.*reward){mark}", logs_nan_as_zero=True)


ANY = Trainer("", "text")
CSV = Trainer("", "csv")
JSON = Trainer("", "json")
JSON_LINES = Trainer("", "json-lines")
TENSORBOARD = Trainer("", "tensorboard")
LIGHTNING_CSV = Trainer("lightning", "lightning-csv")
HALFSTEP = Trainer("halfstep", "halfstep", r"halfstep: step=")
DEEPSPEED_FUSED = Trainer(
    "deepspeed",
    "deepspeed-fused",
    r"Grad overflow on iteration|dynamic loss scale|Using static loss scale"
    r"|Overflow detected\. Skipping step\. Attempted",
)
LIGHTNING_RICH = Trainer("lightning", "text", r"[\u2501\u2578\u257a] .*v_num:")

# The first that matches wins.
_KNOWN = (
    HALFSTEP,
    _fairseq("-tqdm", r"%\|.*num_updates=.* oom=", old=True),
    _fairseq("-tqdm", r"%\|.*num_updates="),
    _fairseq("-simple-old", r"\A(?:\| epoch \d+:.*num_updates=|.*num_updates=.* oom=)", old=True),
    _fairseq("-simple-new", r"epoch \d+:.*num_updates="),
    _fairseq("-json", r'"num_updates".*"oom"', old=True),
    _fairseq("-json", r'"update".*"num_updates"'),
    _fairseq(
        "",
        r'\| num_updates \d|"train_num_updates"|overflow detected, |Minimum loss scale reached'
        r"|gradients are (?:Nan/Inf|inconsistent)",
    ),
    Trainer("thseq", "thseq", r"thseq\.|Epoch: \d+\(\d+/\d+\), step=", counts_updates=True),
    Trainer(
        "megatron",
        "megatron",
        r"elapsed time per iteration|found (?:NaN|Inf) in local",
        omits_nan_loss=True,
    ),
    Trainer("deepspeed", "deepspeed-zero", r"\] OVERFLOW!"),
    DEEPSPEED_FUSED,
    Trainer(
        "deepspeed",
        "deepspeed",
        r"step=\d+, skipped=\d+, lr=|iter time \(s\)|SamplesPerSec=|loss scale already at minimum",
        counts_skips_so_far=True,
    ),
    Trainer("apex", "apex-amp", r"Gradient overflow[.,] |OVERFLOW within closure"),
    _hugging_face("hf-trainer-state", r'(?=.*"learning_rate")(?=.*"epoch").*"loss".*"step"'),
    _hugging_face("json-lines", r'(?=.*"current_steps", "total_steps").*"loss"'),  # LLaMA-Factory
    _hugging_face("tensorboard", r'\["global_step", "train/loss", .*"train/learning_rate"'),
    _hugging_face("hf-console", r"(?=.*\{'loss': ).*'(?:epoch|learning_rate)': "),
    Trainer("huggingface", "hf-console", r"\{'loss': .*'epoch': |inf/nan during batch_number"),
    # Its losses are sums since the last row, so the one at step 0 compares with no other.
    Trainer("spacy", "text", r"LOSS [A-Z].* SCORE", counts_updates=True),
    LIGHTNING_RICH,
    Trainer("lightning", "text", r"v_num[=:]"),
)
TRAINER_STATE = next(trainer for trainer in _KNOWN if trainer.format == "hf-trainer-state")
_MARKS = [(re.compile(trainer.mark), trainer) for trainer in _KNOWN]


def recognise(text: str, otherwise: Trainer = ANY) -> Trainer:
    text = text[:2000]
    return next((trainer for mark, trainer in _MARKS if mark.search(text)), otherwise)
