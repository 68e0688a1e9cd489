"""Settling each column's decimal mark or date order.

A flag comes first. Then comes what the column proves, with a value such as 12,5 or 31.01.2024 that
has only one reading. Then comes what training read, unless other columns prove that the file has
been saved in another way since. What is still open is refused.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import pyarrow as pa

from sparktrain.cli.notices import say, some_columns
from sparktrain.errors import DataError
from sparktrain.files.options import ReadOptions
from sparktrain.tabular.spelling import Spelling
from sparktrain.tabular.text import dates, numbers
from sparktrain.tabular.text.profiles import Profile


def settled(
    drafts: Mapping[str, Spelling],
    profiles: Mapping[str, Profile],
    given: ReadOptions,
    trained: Collection[str] = (),
) -> dict[str, Spelling]:
    """The `drafts`, fit to read the profiled values. Those of `trained` are a model's own."""
    spellings = dict(drafts)
    for convention in (_DecimalMark(given), _DateOrder(given)):
        own = {name: x for name, x in drafts.items() if x.kind in convention.kinds}
        own_profiles = {name: profiles[name] for name in own if name in profiles}
        for name, answer in convention.answers(own, own_profiles, trained).items():
            spellings[name] = convention.spelled(drafts[name], profiles[name], answer)
    return spellings


def require_kind(name: str, kind: str, profile: Profile, *, guessed: bool = False) -> None:
    """Raise if a column of numbers, dates or times has other values."""
    trait = "date" if kind == "timestamp" else kind
    way_out = f" or --categorical {name!r}." if guessed else "."
    if strays := profile[f"no {trait}"]:
        stray = profile.example(f"no {trait}")
        raise DataError(
            f"Column {name!r} holds {trait}s, but {strays:,} of its values don't look like one, "
            f"such as {stray!r}. Correct them, or give --missing {stray!r}{way_out}"
        )
    if trait == "date" and (stray := profile.example("impossible")):
        raise DataError(
            f"Column {name!r} has {stray!r}, which is no date. Write it as 2024-01-31, or give "
            f"--missing {stray!r}{way_out}"
        )


def try_on_examples(spellings: Mapping[str, Spelling], profiles: Mapping[str, Profile]) -> None:
    """Raise on the driver what a task would raise later, buried in Spark's own error."""
    for name, profile in profiles.items():
        if name in spellings:
            examples = [x for some in profile.examples.values() for x in some]
            spellings[name].read(pa.array(examples, pa.string()), name, "UTC")


class _Convention:
    """One question about a file's text, which has two answers."""

    kinds: tuple[str, ...]
    choices: tuple[str, str]
    doubts: tuple[str, ...]  # the traits of values whose two readings differ
    subject: str
    doubt: str
    flag: str

    def __init__(self, given: ReadOptions) -> None:
        self.given = given

    def answers(
        self,
        drafts: Mapping[str, Spelling],
        profiles: Mapping[str, Profile],
        trained: Collection[str],
    ) -> dict[str, str]:
        """For the columns whose draft doesn't do as it is."""
        if told := self.told():
            return dict.fromkeys(profiles, told)
        stored = {name: self.stored(drafts[name]) for name in profiles}
        answers = {name: x for name in profiles if (x := self._proven(name, profiles[name]))}
        has_changed = any(stored[name] not in ("", x) for name, x in answers.items())
        proven = set(answers.values())
        of_file = proven.pop() if len(proven) == 1 else ""
        for name, profile in profiles.items():
            if name in answers or not profile.example(*self.doubts):
                continue
            if of_file and (has_changed or stored[name] in ("", of_file)):
                answers[name] = of_file
            elif has_changed:
                raise self.refusal(name, profile)
            elif name not in trained:
                answers[name] = self.usual(name, profile)
        self._report({name: x for name, x in answers.items() if stored[name] not in ("", x)})
        return answers

    def told(self) -> str:
        raise NotImplementedError

    def stored(self, spelling: Spelling) -> str:
        raise NotImplementedError

    def spelled(self, draft: Spelling, profile: Profile, answer: str) -> Spelling:
        """It holds only what was seen, so that scoring takes nothing else for granted."""
        raise NotImplementedError

    def usual(self, name: str, profile: Profile) -> str:
        """For a column of which nothing is known."""
        raise self.refusal(name, profile)

    def refusal(self, name: str, profile: Profile) -> DataError:
        one, other = self.choices
        return DataError(
            f"In column {name!r}, {profile.example(*self.doubts)!r} {self.doubt}. Give "
            f"{self.flag} {one} or {self.flag} {other}"
        )

    def _proven(self, name: str, profile: Profile) -> str:
        proven = [choice for choice in self.choices if profile[f"only {choice}"]]
        if len(proven) > 1:
            one, other = (profile.example(f"only {choice}") for choice in proven)
            raise DataError(
                f"Column {name!r} mixes {self.subject}s, as in {one!r} and {other!r}. Write all "
                "of its values in one way."
            )
        return "".join(proven)

    def _report(self, changed: Mapping[str, str]) -> None:
        for choice in self.choices:
            if names := [name for name, answer in changed.items() if answer == choice]:
                say(
                    f"The values of {self.given.data} show the {self.subject} {choice!r}, unlike "
                    f"those of training, so that is used for {some_columns(names)}."
                )


class _DecimalMark(_Convention):
    kinds = ("number",)
    choices = numbers.MARKS
    doubts = "either ,", "either ."
    subject, doubt, flag = "decimal mark", "could be a fraction or thousands", "--decimal"

    def told(self) -> str:
        return self.given.decimal

    def stored(self, spelling: Spelling) -> str:
        return spelling.mark

    def spelled(self, draft: Spelling, profile: Profile, answer: str) -> Spelling:
        other = numbers.OTHER_MARK[answer]
        decimal = answer if self.told() or profile[f"has {answer}"] else ""
        return replace(draft, decimal=decimal, thousands=other if profile[f"has {other}"] else "")

    def usual(self, name: str, profile: Profile) -> str:
        if self.given.delimiter == ",":
            return "."
        if profile["either ,"]:
            raise self.refusal(name, profile)
        if self.given.delimiter == ";":  # as where people write 1.234 for thousands
            say(
                f"In column {name!r}, {profile.example('either .')!r} is taken for a fraction. If "
                "it means thousands, give --decimal ,"
            )
        return "."


class _DateOrder(_Convention):
    kinds = "date", "timestamp"
    choices = dates.ORDERS
    doubts = ("either date",)
    subject, doubt, flag = "date order", "could have the day or the month first", "--date-order"

    def told(self) -> str:
        return self.given.date_order

    def stored(self, spelling: Spelling) -> str:
        return spelling.date_order

    def spelled(self, draft: Spelling, profile: Profile, answer: str) -> Spelling:
        seen = "".join(one for one in dates.SEPARATORS if profile[f"date with {one}"])
        return replace(draft, date_order=answer, date_separators=seen)
