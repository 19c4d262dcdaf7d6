"""What one line, row or JSON object of a log says."""

from dataclasses import dataclass
from typing import Literal

from halfstep.log_doctor.trainers import ANY, Trainer

# What an entry's step counts. A "position" is an unnamed count, as in a progress bar. A line with
# no counter has "nearby": the step, if any, of a line near it.
Counter = Literal["step", "batch", "position", "epoch", "nearby"]


@dataclass(slots=True)
class Entry:
    """None is a value that is not shown, which is not the same as NaN."""

    line: int
    text: str
    trainer: Trainer = ANY

    # Whose it is.
    run: str = ""  # as a table names it
    engine: str = ""  # one of several optimizers of a run
    series: str = ""  # the name of its loss, if this kind of line has one
    rank: str = ""
    label: str = ""  # the other words of the line
    is_summary: bool = False  # it shows a validation loss too

    tag: int = 0  # its place among all entries, as a line may hold several
    counter: Counter = "nearby"
    step: int | None = None
    total: int | None = None
    epoch: float | None = None
    batch: int | None = None  # within the epoch, where the step is another count
    nearby_step: int | None = None  # of a message: the one that a progress bar had come to

    loss: float | None = None
    discriminator_loss: float | None = None  # of a GAN
    zero_parts: float | None = None  # the share that is 0, of the parts that make up the loss
    grad_norm: float | None = None
    loss_scale: float | None = None
    sample_size: float | None = None
    lr: float | None = None
    accuracy: float | None = None  # a share or a percentage
    cross_entropy: float | None = None  # in nats, where the log shows that its loss is one
    term_weight: float | None = None  # of one term of the loss, which a schedule may raise
    exact_zeros: tuple[str, ...] = ("lr", "grad_norm")  # of which a 0 is not a rounded value
    skipped: int | None = None  # of this step, or of those since the last such line
    skipped_is_number: bool = False  # and no word, so that a 1 may be a running total
    skipped_so_far: int | None = None
    skip_count: int | None = None  # which may be either of those, but is no flag
    skipped_among: int | None = None  # as in "3 of 50 skipped"
    stopped: bool = False  # the trainer gave up here, over overflows or a NaN

    odd_scale: float | None = None  # 0 or no power of two: a small one, rounded, or something else
    is_guess: bool = False  # no name says that its loss is one
    in_bar: bool = False
    in_table: bool = False
    fills_gaps: bool = False  # its row has values that the loss's rows lack, so a NaN may be none
    cut_off: bool = False  # the file ends in this line, so its last number may be incomplete

    @property
    def lap(self) -> int | None:
        """The whole epoch that its step is counted within."""
        return None if self.epoch is None or self.counter == "epoch" else int(self.epoch)
