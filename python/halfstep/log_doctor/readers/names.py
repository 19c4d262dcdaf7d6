"""What the name of a metric means."""

import functools
import re
from typing import NamedTuple


class Meaning(NamedTuple):
    role: str
    rank: int  # among names for that role; the lowest is the best

    @property
    def is_loss(self) -> bool:
        """Of any kind: the whole, a part, a stand-in or a validation loss."""
        return "loss" in self.role.split()

    @property
    def is_counter(self) -> bool:
        return self.role in ("step", "batch", "epoch")


WEAK = 500  # a rank for names such as "scale", which count only beside a loss
GAN_TERM = 2 * WEAK  # the rank of names such as "G_GAN" and "errD", which are added up
_D = "(?:d|dis|disc|discriminator)"
DISCRIMINATOR = re.compile(rf"(?i)(?:train/)?(?:{_D}[_ ]?loss|(?:loss|err)[_ /]?{_D})")

TRAINING = {"train", "training", "trainer", "tr", "trn"}
HELD_OUT = {"val", "valid", "validation", "validating", "eval", "evaluation", "evaluating"}
HELD_OUT |= {"test", "testing", "dev", "cv"}
CHINESE_SPLITS = {"训练": "train", "验证": "validation", "测试": "test", "评估": "eval"}
SETTINGS = {"min", "max", "init", "initial", "threshold", "window", "weight", "weights", "coef"}
SETTINGS |= {"coeff", "factor", "ratio", "lambda", "time", "best", "per", "every", "warmup", "std"}
SETTINGS |= {"save", "static", "dynamic", "clip", "start", "accumulation", "final", "minimum"}
DATE_WORDS = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun"

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_VERSUS = re.compile(r"(?i) vs\.? val[a-z]*")  # a chart of both, whose folders tell them apart
_GAN_TERM = re.compile(r"(?:err)?[DG](?:_[A-Za-z]\w*)?")
# As in "losses/total_loss", "TrainLossPerSample" and "Loss/loss/mean".
_WHOLE_LOSS = re.compile(
    r"(?:loss|losses) (total )?loss(?: mean)?|loss per (?:sample|token|word|frame|batch|step)"
)
_TERM_WEIGHT = re.compile(
    r"(?:\w+ )+(?:weight|w)|(?:\w+ )*(?:beta|lambda|coef\w*|anneal\w*)"
    r"|(?:lambda|beta|anneal\w*) \w+"
)
_SKIPS = {"skip", "skips", "skipped", "overflow", "overflows"}
_OF_COUNT = {"n", "num", "count", "total", "steps", "updates", "batches", "grad", "scaler"}
_FILLER = TRAINING | {"metrics", "current", "cur", "curr", "amp", "fp", "value", "optim"}
_FILLER |= {"halfstep"}
# Each role's usual names, best first, without their separators. Those after "|" are weak.
_USUAL = {
    "step": "globalstep totalstep step numupdates iteration iter itr optimizerstep optstep stepnum "
    "globaliter globaliteration niter iternum update steps iterations iters updates globalsteps "
    "numsteps nsteps numiter stepcount stepno stepid it itn globalstepmaxsteps nupdates "
    "totaltimesteps timesteps timetotaltimesteps | s up",
    "batch": "batch batchidx batchid batchnum batchnumber minibatch stepinepoch batches",
    "epoch": "epoch ep epochs epo",
    "loss": "lossstep loss totalloss losstotal lmloss batchloss steploss lossbatch reducedloss "
    "totloss lossall allloss avgloss lossavg averageloss meanloss lossmean runningloss avrloss "
    "losses epochloss lossepoch lossvalue trl",
    "other loss": "nll ce xent crossentropy bce mse cost objective avgcost averagecost ppl "
    "perplexity | l rmse mae",
    "validation loss": "tel",
    "grad_norm": "gradnorm gnorm gradientnorm gradnormtotal totalgradnorm globalgradnorm totalnorm "
    "globalnorm | gn norm",
    "loss_scale": "lossscale gradscale scalerscale gradscaler lossscaler lossscaling "
    "| scale scaler",
    "accuracy": "acc accuracy accu topacc acctop accuracytop categoricalaccuracy binaryaccuracy "
    "sparsecategoricalaccuracy meantokenaccuracy tokenacc avgacc batchacc",
    "error_rate": "wer validwer evalwer valwer devwer",
    "log2_scale": "lglossscale",
    "sample_size": "samplesize",
    "lr": "lr learningrate",
    "skipped": "skipped skip overflow foundinf isskipped stepskipped skippediterations "
    "stepwasskipped optimizerstepwasskipped",
    "skipped_so_far": "skippedsteps numskipped totalskipped",
    "skip_count": "nanbatches nansteps nangrads",
    "run": "run runname runid experiment trial",
}
_EXACT = {
    name: Meaning(role, WEAK * weak + rank)
    for role, names in _USUAL.items()
    for weak, group in enumerate(names.split("|"))
    for rank, name in enumerate(group.split())
}


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name[-200:])]


@functools.lru_cache(maxsize=4096)
def meaning(name: str) -> Meaning | None:
    """A "loss" is the whole of it, and a "loss part" is one term, such as `box_loss`."""
    words = [word for word in words_of(_VERSUS.sub("", name)) if word not in _FILLER]
    joined = (
        "step" if name == "#" or name.endswith(".step") else "".join(words).removeprefix("train")
    )
    is_loss = any(word.endswith(("loss", "losses")) for word in words) and "scal" not in joined
    if "log2" in name.lower() and joined in ("logscale", "loglossscale"):
        return _EXACT["lglossscale"]
    if joined in _EXACT and not (is_loss and name[-1].isdigit()):
        return _EXACT[joined]
    if _SKIPS.intersection(words) and _SKIPS.union(_OF_COUNT).issuperset(words):
        return Meaning("skipped_so_far" if "total" in words else "skip_count", 100)
    if is_loss and (whole := _WHOLE_LOSS.fullmatch(" ".join(words))):
        return Meaning("loss", 90 + (not whole[1]))
    if _TERM_WEIGHT.fullmatch(" ".join(words)) and not name[-1].isdigit():
        return Meaning("term_weight", "kl" not in joined)
    if SETTINGS.intersection(words) or (is_loss and words[-1] in ("num", "count")):
        return None
    if HELD_OUT.intersection(words) or joined.startswith(("valloss", "validloss", "testloss")):
        return Meaning("validation loss", 0) if is_loss else None
    rank = 100 + len(words)
    if "lossscale" in joined:
        return Meaning("loss_scale", rank)
    if "gnorm" in words or ("grad" in joined and "norm" in joined):
        return Meaning("grad_norm", rank - ("total" in words))
    if "lr" in words or "learningrate" in joined:
        return Meaning("lr", rank)
    if is_loss or name.startswith("l_"):
        return Meaning("loss part", rank)
    if words[-1:] in (["mse"], ["nll"], ["xent"]):
        return Meaning("other loss", rank)
    return Meaning("other loss", GAN_TERM) if _GAN_TERM.fullmatch(name) else None


def series_name(name: str) -> str:
    """One name for `loss` and `Train Loss`."""
    words = [word for word in words_of(name) if word not in _FILLER]
    return "_".join(words + re.findall(r"\d+$", name)) or name
