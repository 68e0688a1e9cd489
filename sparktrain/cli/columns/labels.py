"""The label's column: whether it holds classes or amounts, and how it is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.cli.job import JobConfig
from sparktrain.cli.notices import say
from sparktrain.data import kinds
from sparktrain.data.columns import Table
from sparktrain.data.keys import as_text
from sparktrain.files.source import Source
from sparktrain.runtime.spark.frames.summaries import summaries
from sparktrain.tabular.spelling import Spelling
from sparktrain.tabular.text import numbers
from sparktrain.tabular.text.profiles import MISSING, NO_AMOUNT, present

_MOST_GUESSED_CLASSES = 20
_MOST_LISTED = 100  # enough also if each class is written in several ways
# A number that is written back as it was read, but for a ".0".
_ROUND_TRIPS = r"^-?(0|[1-9]\d*)([.,](0|\d*[1-9]))?$"
_MOST_CHARACTERS = 15  # which a double is sure to keep


def task_and_spelling(
    source: Source, name: str, draft: Spelling | None, job: JobConfig
) -> tuple[str, Spelling | None]:
    if job.task == "regression":
        return job.task, draft
    if source.kinds[name] in kinds.NUMBERS:
        return job.task or _task_of_typed(source, name, job), draft
    if draft and draft.kind == "number":
        return _of_numbers(source, name, draft, job)
    return "classification", draft if source.has_types else _of_words(source, name, job)


def _task_of_typed(source: Source, name: str, job: JobConfig) -> str:
    values = _Labels.of(source, name, job.missing).values
    return _guessed_task(name, list(map(float, values)))


def _of_numbers(source: Source, name: str, draft: Spelling, job: JobConfig) -> tuple[str, Spelling]:
    """Classes are numbers only if that keeps their text, so that 1.1 and 1.10 stay apart."""
    as_text = Spelling("category", missing=[*draft.missing, *NO_AMOUNT])
    labels = _Labels.of(source, name, as_text.missing)
    amounts = draft.read(pa.array(labels.values, pa.string()), name, "UTC").drop_null()
    distinct = amounts.unique().to_pylist()
    if not labels.odd or name in map(source.find, job.numeric):
        return job.task or _guessed_task(name, distinct), draft
    if job.task:
        return job.task, as_text
    are_few = len(labels.values) <= _MOST_GUESSED_CLASSES
    if (labels.code and (are_few or not draft.mark)) or (are_few and len(distinct) < len(amounts)):
        say(
            f"{name!r} has labels such as {labels.code or labels.odd!r}, which are taken for the "
            "names of classes. If they are amounts, give --task regression."
        )
        return "classification", as_text
    task = _guessed_task(name, distinct) if are_few else "regression"
    return task, as_text if task == "classification" else draft


def _of_words(source: Source, name: str, job: JobConfig) -> Spelling | None:
    """NA is also North America and sodium, so it is a class unless rows may lack a label."""
    if source.kinds[name] != "string":
        return None
    is_listed = name in map(source.find, job.categorical)
    kept = MISSING if is_listed else () if job.skip_unlabelled else ("na",)
    spelling = Spelling("category", missing=[x for x in MISSING if x not in kept] + job.missing)
    if word := kept and _Labels.of(source, name, spelling.missing).word:
        say(
            f"{name!r} has the label {word!r}, which is kept as a class. If it means that there "
            f"is none, give --missing {word!r} --skip-unlabelled."
        )
    return spelling


def _guessed_task(name: str, amounts: list[float]) -> str:
    if len(amounts) > _MOST_GUESSED_CLASSES or any(value % 1 for value in amounts):
        return "regression"
    if len(amounts) > 2:
        say(
            f"{name!r} has {len(amounts)} different whole numbers, which are taken for classes. If "
            "they are amounts, give --task regression."
        )
    return "classification"


@dataclass
class _Labels:
    """What a column's labels look like. An example is empty if there is none.

    Attributes:
        values: All of them, or else a few more than could be guessed to be classes.
        odd: One that is no number as a number is written back.
        code: One with a leading zero, or with too many digits for a double.
        word: One that often stands for a missing value.
    """

    values: list[str] = field(default_factory=list)
    odd: str = ""
    code: str = ""
    word: str = ""

    @classmethod
    def of(cls, source: Source, name: str, missing: list[str]) -> _Labels:
        total = cls()
        for report in summaries(source.rows, [name], _Listing(name, missing), "reading labels"):
            total.add(cls(**report))
        return total

    def add(self, other: _Labels) -> None:
        self.values = sorted({*self.values, *other.values})[:_MOST_LISTED]
        self.odd = self.odd or other.odd
        self.code = self.code or other.code
        self.word = self.word or other.word


@dataclass(frozen=True)
class _Listing:
    name: str
    missing: list[str]

    def __call__(self, tables: Iterator[Table], tick: Callable[[], None]) -> dict[str, Any]:
        total = _Labels()
        for table in tables:
            values = present(as_text(table[self.name]), self.missing).drop_null().unique().sort()
            is_short = pc.utf8_length(values).to_numpy() <= _MOST_CHARACTERS
            masks = (
                ~(numbers.matches(values, _ROUND_TRIPS) & is_short),
                numbers.matches(values, numbers.CODE),
                pc.is_in(pc.utf8_lower(values), pa.array(MISSING)),
            )
            examples = ("".join(pc.filter(values, mask)[:1].to_pylist()) for mask in masks)
            total.add(_Labels(values[:_MOST_LISTED].to_pylist(), *examples))
        return asdict(total)
