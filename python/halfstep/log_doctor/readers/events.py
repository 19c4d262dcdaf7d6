"""TensorBoard's event files."""

from collections.abc import Callable, Iterator
from pathlib import Path

from halfstep.log_doctor.problems import LogError, Notes

MARK = b"brain.Event:"


def _scalars(path: Path, notes: Notes) -> Iterator[tuple[int, str, float]]:
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise LogError(
            "TensorBoard's event files need its reader. Run: pip install 'halfstep[tensorboard]'"
        ) from None
    # TensorBoard's loaders stop in silence at a damaged record, so this is the reader below them.
    reader, event = pywrap_tensorflow.PyRecordReader_New(str(path)), Event()
    while True:
        try:
            reader.GetNext()
        except errors.OutOfRangeError:
            return
        except errors.DataLossError as error:
            if "has truncated record" in error.message:  # as while it is being written
                notes.add(f"An event file is cut off. It was read up to step {event.step}.")
            else:
                notes.damage = f"An event file is damaged, and ends at step {event.step}."
                notes.add(notes.damage)
            return
        event = Event.FromString(reader.record())
        for value in event.summary.value:
            if value.HasField("simple_value"):
                yield event.step, value.tag, value.simple_value
            elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                scalar = make_ndarray(value.tensor)
                if scalar.dtype.kind in "fiu":
                    yield event.step, value.tag, float(scalar)


def read_events(path: Path, notes: Notes, take: Callable[[int, dict[str, object]], object]) -> None:
    """The scalars that follow one another at one step are a row. Rows are numbered as lines."""
    row: dict[str, object] = {}
    for step, tag, value in _scalars(path, notes):
        if row and (step != row["global_step"] or tag in row):
            take(notes.event_rows, row)
            row = {}
        notes.event_rows += not row
        row.setdefault("global_step", step)
        row[tag if tag != "global_step" else "logged step"] = value
    if row:
        take(notes.event_rows, row)
