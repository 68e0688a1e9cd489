"""How each column's decimal mark or date order is chosen.

A flag comes first. Then comes what the column proves, with a value such as 12,5 or 31.01.2024 that
has only one reading. Then comes what training read, unless other columns prove that the file has
been saved in another way since. What is still open is refused.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from sparktrain.errors import DataError
from sparktrain.files.options import TableOptions, say, some_columns
from sparktrain.files.profiles import Profile
from sparktrain.files.source import Source
from sparktrain.runtime.frame import is_spark
from sparktrain.tabular.spelling import Spelling
from sparktrain.tabular.text import dates, numbers


class _Question(NamedTuple):
    """A question about a file's text. `trait` is that of the values that leave it open."""

    subject: str
    answers: tuple[str, str]
    trait: str
    ambiguity: str
    flag: str


_MARK = _Question(
    "decimal mark", numbers.MARKS, "either number", "be a fraction or thousands", "--decimal"
)
_ORDER = _Question(
    "date order", dates.ORDERS, "either date", "have the day or the month first", "--date-order"
)


def complete_spellings(
    source: Source,
    drafts: Mapping[str, Spelling],
    profiles: Mapping[str, Profile],
    trained: Collection[str] = (),
) -> dict[str, Spelling]:
    """Complete the `drafts` so that they read the profiled values. `trained` are a model's own.

    A spelling holds only what was seen, so that scoring takes nothing else for granted.
    """
    spellings, given = dict(drafts), source.options
    marks = {x: drafts[x].mark for x in profiles if x in drafts and drafts[x].kind == "number"}
    for name, mark in _answer(_MARK, given.decimal, marks, profiles, trained, given).items():
        other, profile = numbers.OTHER_MARK[mark], profiles[name]
        decimal = mark if given.decimal or profile[f"has {mark}"] else ""
        thousands = other if profile[f"has {other}"] else ""
        spellings[name] = replace(drafts[name], decimal=decimal, thousands=thousands)
    dated = (x for x in profiles if x in drafts and drafts[x].kind in ("date", "timestamp"))
    orders = {name: drafts[name].date_order for name in dated}
    for name, order in _answer(_ORDER, given.date_order, orders, profiles, trained, given).items():
        seen = "".join(one for one in dates.SEPARATORS if profiles[name][f"date with {one}"])
        spellings[name] = replace(drafts[name], date_order=order, date_separators=seen)
    if is_spark(source.rows):  # raise now what a task would raise later, buried in Spark's error
        for name in filter(spellings.__contains__, profiles):
            examples = [x for some in profiles[name].examples.values() for x in some]
            spellings[name].read(pa.array(examples, pa.string()), name, "UTC")
    return spellings


def require_kind(name: str, kind: str, profile: Profile, *, guessed: bool = False) -> None:
    """Raise if a column of numbers, dates or times has other values."""
    trait = "date" if kind == "timestamp" else kind
    way_out = f" or --categorical {name!r}." if guessed else "."
    if trait == "date" and (serial := profile.example("serial")):
        raise DataError(
            f"Column {name!r} holds dates, but {serial!r} looks like a spreadsheet's serial number "
            f"for one. Format its cells as dates and save again, or give --missing {serial!r}"
            f"{way_out}"
        )
    if stray := profile.example(f"no {trait}"):
        raise DataError(
            f"Column {name!r} holds {trait}s, but {profile[f'no {trait}']:,} of its values don't "
            f"look like one, such as {stray!r}. Correct them, or give --missing {stray!r}{way_out}"
        )
    if trait == "date" and (stray := profile.example("impossible")):
        raise DataError(
            f"Column {name!r} has {stray!r}, which is no date. Write it as 2024-01-31, or give "
            f"--missing {stray!r}{way_out}"
        )


def _answer(
    question: _Question,
    told: str,
    stored: Mapping[str, str],
    profiles: Mapping[str, Profile],
    trained: Collection[str],
    given: TableOptions,
) -> dict[str, str]:
    """Answer for those columns whose `stored` answer doesn't do as it is."""
    if told:
        return dict.fromkeys(stored, told)
    answers = {name: x for name in stored if (x := _proven_answer(question, name, profiles[name]))}
    has_changed = any(stored[name] not in ("", x) for name, x in answers.items())
    proven = set(answers.values())
    of_file = proven.pop() if len(proven) == 1 else ""
    for name in [x for x in stored if x not in answers and profiles[x][question.trait]]:
        if of_file and (has_changed or stored[name] in ("", of_file)):
            answers[name] = of_file
        elif has_changed or name not in trained:
            if has_changed or question is _ORDER or not _has_points(name, profiles[name], given):
                one, other = question.answers
                raise DataError(
                    f"In column {name!r}, {profiles[name].example(question.trait)!r} could "
                    f"{question.ambiguity}. Give {question.flag} {one} or {question.flag} {other}"
                )
            answers[name] = "."
    for answer in question.answers:
        if names := [x for x in answers if answers[x] == answer and stored[x] not in ("", answer)]:
            say(
                f"The values of {given.data} show the {question.subject} {answer!r}, unlike those "
                f"of training, so that is used for {some_columns(names)}."
            )
    return answers


def _proven_answer(question: _Question, name: str, profile: Profile) -> str:
    proven = [answer for answer in question.answers if profile[f"only {answer}"]]
    if len(proven) > 1:
        one, other = (profile.example(f"only {answer}") for answer in proven)
        raise DataError(
            f"Column {name!r} mixes {question.subject}s, as in {one!r} and {other!r}. Write all of "
            "its values in one way."
        )
    return "".join(proven)


def _has_points(name: str, profile: Profile, given: TableOptions) -> bool:
    """Whether a column that proves nothing may be taken to have decimal points."""
    if given.delimiter == ";" and not profile["has ,"]:  # as where people write 1.234 for thousands
        say(
            f"In column {name!r}, {profile.example('either number')!r} is taken for a fraction. If "
            "it means thousands, give --decimal ,"
        )
    return given.delimiter == "," or not profile["has ,"]
