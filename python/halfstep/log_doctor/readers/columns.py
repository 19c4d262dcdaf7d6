"""Rows whose values have names: those of a table, of JSON, and of TensorBoard's events."""

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

from halfstep.log_doctor import trainers
from halfstep.log_doctor.entry import Entry
from halfstep.log_doctor.problems import MAX_RUNS, LogError, Notes
from halfstep.log_doctor.readers.layout import WITNESSES, Field, Given, Layout, Values, lay_out
from halfstep.log_doctor.readers.names import HELD_OUT, TRAINING, Meaning, meaning, series_name
from halfstep.log_doctor.remarks import Alarms
from halfstep.log_doctor.trainers import Trainer

_TENSORBOARD_EXPORT = ["wall time", "step", "value"]
_METRIC_COLUMNS = ("tag", "metric", "key", "name", "variable")  # beside "value", in a long table
_RUN_AND_METRIC = re.compile(r"(.+) - (.+)")  # as Weights & Biases exports them
_LATER_OPTIMIZER = re.compile(r"halfstep/[1-9]\d*(?=/)")  # the first goes with the loss
_MAX_LOSSES = 4  # columns that are each judged as a run's whole loss


def _is_shown(cell: object) -> bool:
    return str(cell).strip().lower() not in ("", "nan", "none")


def _choices(fields: list[Field], trainer: Trainer) -> list[Layout]:
    """A layout for each column that holds a whole loss, best first. A sparse table has a row for
    each logging call, so the row of an epoch's mean has no loss of a step."""
    layouts = [lay_out(fields, trainer)]
    while len(layouts) < _MAX_LOSSES:
        # Trainer's "train_loss" is the mean of the whole run, and would join the series of "loss".
        fields = [each for each in fields if series_name(each.name) != layouts[-1].series]
        if not any(each.meaning.role == "loss" for each in fields):
            break
        layouts.append(lay_out(fields, trainer))
    return layouts


def _chosen(layouts: list[Layout], values: Values) -> Layout:
    for layout in layouts:
        if not layout.losses or values[layout.losses[0]] is not None:
            return layout
    return layouts[0]


class Columns:
    """The layouts of a row: one for each run that it holds."""

    def __init__(self, names: Sequence[str], given: Given, trainer: Trainer) -> None:
        self.names = names
        self.labels: dict[str, int] = {}  # the columns that name a row's run and its split
        lowered = [name.lower() for name in names]
        self.is_export = lowered == _TENSORBOARD_EXPORT
        bare = {name.removeprefix("train/") for name in names}
        self.is_final_summary = "train_runtime" in bare and "loss" not in bare
        self.metric_column = next((lowered.index(n) for n in _METRIC_COLUMNS if n in lowered), None)
        self.value_column = lowered.index("value") if "value" in lowered else None
        by_run: dict[tuple[str, str], list[Field]] = defaultdict(list)
        for index, name in enumerate(names):
            match = _RUN_AND_METRIC.fullmatch(name)
            run, metric = match.groups() if match else ("", name)
            found = self._meaning(name, metric, given)
            if found and found.role in ("run", "split"):
                self.labels[found.role] = index
            elif found:
                engine = _LATER_OPTIMIZER.search(metric)
                by_run[run, engine[0] if engine else ""].append(Field(index, metric, found))
        # As in {"train": [...], "val": [...]}, which may as well hold accuracies.
        splits = [n for n, name in enumerate(lowered) if name in TRAINING]
        is_bare = all(each.meaning.is_counter for each in chain.from_iterable(by_run.values()))
        self._is_guess = bool(splits) and is_bare and not given and self.value_column is None
        if self._is_guess:
            by_run["", ""].append(Field(splits[0], names[splits[0]], Meaning("loss", 0)))
        if len(by_run) > MAX_RUNS + 1:
            raise LogError(f"it has more than the limit of {MAX_RUNS} runs. Export fewer.")
        shared = [each for each in by_run.get(("", ""), []) if each.meaning.is_counter]
        self.has_counter = bool(shared)
        self.counters = lay_out(shared, trainer)
        self._choices: list[list[Layout]] = []
        self._full_row: Sequence[object] = ()  # the last with a finite loss
        for owner, fields in by_run.items():
            choices = _choices([*shared, *fields] if any(owner) else fields, trainer)
            for layout in choices:
                layout.run, layout.engine = owner
                layout.has_validation = False  # a table's columns are the same in every row
            if choices[0].measures or "lr" in choices[0].places:
                self._choices.append(choices)
        self.layouts = [choices[0] for choices in self._choices]
        self.validation = [
            each.index
            for fields in by_run.values()
            for each in fields
            if each.meaning.role == "validation loss"
        ]
        self._all_nan = {*self.validation}  # those that have had no number and no gap yet
        layouts = (self.counters, *chain.from_iterable(self._choices))
        self.indices = sorted({*self.validation}.union(*(each.indices() for each in layouts)))

    @property
    def measures(self) -> bool:
        return any(layout.measures for layout in self.layouts)

    @functools.cached_property
    def is_long(self) -> bool:
        """Whether each row names its one metric."""
        return not self.measures and None not in (self.metric_column, self.value_column)

    def _meaning(self, name: str, metric: str, given: Given) -> Meaning | None:
        for role, wanted in given.items():
            if wanted.lower() in (name.lower(), metric.lower()):
                return Meaning(role, -2)
        if name.lower() in ("split", "mode", "phase", "stage", "subset"):
            return Meaning("split", 0)
        found = meaning("loss" if self.is_export and name.lower() == "value" else metric)
        if found and found.role in ("loss part", "other loss") and "loss" in given:
            return None
        return None if found and found.role in given else found

    def _fills_gaps(self, cells: Sequence[object]) -> bool:
        pairs = zip(self._full_row, cells, strict=False)
        return not self._full_row or any(_is_shown(new) > _is_shown(old) for old, new in pairs)

    def _see_validation(self, index: int, value: float | None, row: Entry, alarms: Alarms) -> None:
        """A sparse table may hold NaN for no value, so it takes a longer gap than any before."""
        kind = row.run, self.names[index]
        if value is None or math.isfinite(value):
            self._all_nan.discard(index)
        if not value:  # a 0 may stand for a NaN, and is no recovery
            return
        if index in self._all_nan:
            alarms.bear(kind)
        elif not math.isfinite(value) or alarms.has_blown_up(kind, value, row.loss):
            alarms.see(kind, row)
        else:
            alarms.answer(kind)

    def entries(
        self, line: int, text: str, cells: Sequence[object], values: Values, notes: Notes
    ) -> list[Entry]:
        """`values` has the number in each of the cells at `indices`."""
        if "split" in self.labels and str(cells[self.labels["split"]]).strip().lower() in HELD_OUT:
            notes.loss_lines.validation += any(layout.losses for layout in self.layouts)
            return []
        entries, run = [], str(cells[self.labels["run"]]).strip() if "run" in self.labels else ""
        fullest = None
        for choices in () if self.is_final_summary else self._choices:
            layout = _chosen(choices, values)
            entry = layout.entry(line, text, values)
            fullest = entry if not fullest or entry.loss is not None else fullest
            entry.in_table, entry.run = True, entry.run or run
            if self._is_guess:
                entry.is_guess, entry.label = True, layout.names["loss"]
            if entry.skipped and entry.skipped_is_number:
                entry.skipped_is_number = not str(cells[layout.places["skipped"]]).strip().isalpha()
            if layout.run:  # a row of many runs is too wide to quote
                entry.text = f"{layout.run}: step {entry.step}, loss {entry.loss}"
            shown = (entry.loss, entry.grad_norm, entry.loss_scale, entry.lr, entry.skipped)
            if shown.count(None) < len(shown) or entry.skipped_so_far is not None:
                entries.append(entry)
            if entry.loss is not None and math.isfinite(entry.loss):
                self._full_row = cells
            elif entry.loss is not None:
                entry.fills_gaps = self._fills_gaps(cells)
        fullest = fullest or self.counters.entry(line, text, values)
        notes.silence.see(fullest, bool(fullest.series))
        if self.validation:
            row = Entry(line, text, run=run, loss=entries[0].loss if entries else None)
            for index in self.validation:
                self._see_validation(index, values[index], row, notes.alarms)
        if not entries or (entries[0].loss is None and all(e.loss is None for e in entries)):
            notes.lines_of_values += self.has_counter
            if self.is_final_summary:
                notes.loss_lines.other += 1
            elif any(values[index] is not None for index in self.validation):
                notes.loss_lines.validation += 1
        return entries


def note_names(layout: Layout, given: Given, notes: Notes) -> None:
    notes.roles_found.update(role for role in given if role in layout.names)
    if layout.losses and layout.trainer.name in ("", "lightning"):
        shown = {r: name for r, name in layout.names.items() if name and r not in WITNESSES}
        used = ", ".join(f"{role} from {name[:80]!r}" for role, name in shown.items())
        notes.add(f"Read {used}.", f"names of {layout.series}")


def _as_number(value: object) -> float | None:
    try:
        value = value.partition("/")[0] if isinstance(value, str) else value  # a step of a total
        return float(value) if isinstance(value, int | float | str) else None
    except (ValueError, OverflowError):
        return None


class Objects:
    """Reads rows that each bring their own names."""

    def __init__(self, notes: Notes, given: Given, trainer: Trainer) -> None:
        self._notes, self._given, self._trainer = notes, given, trainer
        self._columns = functools.lru_cache(maxsize=256)(self._columns_of)

    def _columns_of(self, names: tuple[str, ...]) -> Columns:
        trainer = self._trainer
        if trainer in (trainers.JSON, trainers.JSON_LINES, trainers.TENSORBOARD):
            trainer = trainers.recognise(json.dumps(names), trainer)
        columns = Columns(names, self._given, trainer)
        self._notes.see_names(names)
        for layout in () if columns.is_final_summary else columns.layouts:
            note_names(layout, self._given, self._notes)
        return columns

    def read(self, line: int, row: Mapping[str, object], text: str | None = None) -> list[Entry]:
        columns, cells = self._columns(tuple(row)), list(row.values())
        text = text or json.dumps(row, ensure_ascii=False, default=str)
        if columns.is_long:
            wide = dict(row)
            metric = str(wide.pop(columns.names[columns.metric_column or 0]))
            wide[metric] = wide.pop(columns.names[columns.value_column or 0])
            columns, cells = self._columns(tuple(wide)), list(wide.values())
        values = {index: _as_number(cells[index]) for index in columns.indices}
        return columns.entries(line, text, cells, values, self._notes)
