"""What `train` takes each column for, by the flags and by what its text looks like."""

from __future__ import annotations

from typing import NamedTuple

import pyarrow as pa

from sparktrain.data import kinds
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.files.conventions import complete_spellings, require_kind
from sparktrain.files.conversion import Conversion
from sparktrain.files.options import say, some_columns
from sparktrain.files.profiles import Profile, label_traits, profiles_of
from sparktrain.files.source import Source
from sparktrain.runtime.frame import is_spark
from sparktrain.tabular.spelling import MISSING, NO_AMOUNT, Spelling

_SAMPLE_ROWS = 10_000
_FEW_WORDS = 3
_MOST_GUESSED_CLASSES = 20


class Roles(NamedTuple):
    """The columns of a fit, and how they are made of the file's."""

    label: str
    weight: str
    task: str
    features: list[str]
    categorical: list[str]
    text: list[str]
    conversion: Conversion
    time: str = ""
    offset: str = ""
    group: str = ""


def choose_roles(source: Source, time_zone: str) -> Roles:
    given = source.options
    label, weight = source.find(given.label), given.weight and source.find(given.weight)
    told, left_out = _told_kinds(source), {label, weight, *map(source.find, given.ignore)}
    left_out |= {source.find(given.group)} if given.group else set()
    features = list(map(source.find, given.features))
    # A column that is given a role is a feature, also if --features leaves it out.
    features += (x for x in (told if features else source.kinds) if x not in left_out)
    features = list(dict.fromkeys(features))
    told |= {weight: "number"} if weight else {}
    offset = given.offset and source.find(given.offset)
    told |= {offset: "number"} if offset else {}
    told |= {label: "number"} if given.task == "regression" else {}
    names = list(dict.fromkeys(filter(None, (*features, label, weight, offset))))
    texts = [name for name in names if source.kinds[name] == "string"]

    looked_at = [x for x in texts if told.get(x, "" if source.has_types else "number") == "number"]
    missing = [*MISSING, *NO_AMOUNT, *given.missing]
    profiles = profiles_of(source.rows, dict.fromkeys(looked_at, missing))
    found = told | _guess_kinds({x: profiles[x] for x in profiles if x not in told}, label)
    found |= _find_free_text(source, [x for x in texts if x not in (*told, label)], profiles)
    for name, profile in profiles.items():
        if found[name] not in ("category", "text"):
            require_kind(name, found[name], profile, guessed=name not in told)

    drafts = {name: x for name in names if (x := _draft(source, name, found.get(name)))}
    spellings = complete_spellings(source, drafts, profiles)
    task, spelling = _task_and_spelling(source, label, spellings.pop(label, None))
    spellings |= {label: spelling} if spelling else {}
    coded = [name for name in features if name in told or _are_codes(profiles.get(name))]
    categorical = [name for name in coded if found[name] == "category"]
    text = [name for name in features if found.get(name) == "text"]
    conversion = Conversion({name: name for name in names}, spellings, time_zone)
    return Roles(label, weight, task, features, categorical, text, conversion, offset=offset)


def with_time(source: Source, roles: Roles) -> Roles:
    """Add the column of --time. Text is read as dates or numbers, whatever other role it has."""
    column, conversion = source.find(source.options.time), roles.conversion
    name = next((own for own, x in conversion.sources.items() if x == column), column)
    spellings, known = dict(conversion.spellings), conversion.spellings.get(name)
    if source.kinds[column] == "string" and (not known or known.kind in ("category", "text")):
        name += " as a time" * (name in conversion.sources)
        spellings[name] = _spelling_of_times(source, column)
    sources = conversion.sources | {name: column}
    return roles._replace(
        time=name, conversion=Conversion(sources, spellings, conversion.time_zone)
    )


def _spelling_of_times(source: Source, name: str) -> Spelling:
    missing = [*MISSING, *source.options.missing]
    profiles = profiles_of(source.rows, {name: [*missing, *NO_AMOUNT]})
    if (kind := _guess_kind(profile := profiles[name])) == "category":
        raise DataError(
            f"--time needs dates or numbers, but column {name!r} has values such as "
            f"{profile.example('no date')!r}. Write them as 2024-01-31, or name another column."
        )
    require_kind(name, kind, profile)
    return complete_spellings(source, {name: Spelling(kind, missing=missing)}, profiles)[name]


def with_group(source: Source, roles: Roles, column: str) -> Roles:
    """Make the fit a ranker's, whose rows are grouped by this column."""
    name = source.find(column)
    return roles._replace(
        task="ranking", group=name, conversion=roles.conversion.with_ids(name, source)
    )


def _told_kinds(source: Source) -> dict[str, str]:
    given, told = source.options, dict[str, str]()
    listed = {"category": given.categorical, "number": given.numeric, "text": given.text}
    for kind, names in listed.items():
        for name in map(source.find, names):
            if told.setdefault(name, kind) != kind:
                raise ConfigurationError(
                    f"Column {name!r} is in two of --categorical, --numeric and --text. Choose one."
                )
    if told.get(label := source.find(given.label)) == "text":
        raise ConfigurationError(f"The label {label!r} can't be free text. Take it out of --text.")
    return told


def _guess_kinds(profiles: dict[str, Profile], label: str) -> dict[str, str]:
    guessed = {name: _guess_kind(profile) for name, profile in profiles.items()}
    if codes := [name for name in profiles if name != label and _are_codes(profiles[name])]:
        say(
            f"Values such as {profiles[codes[0]].example('code')!r} look like codes, so they are "
            f"taken for categories in {some_columns(codes)}. If they are amounts, give --numeric."
        )
    measured = (name for name, x in profiles.items() if 2 * x["measure"] > x["value"])
    if measures := [name for name in measured if guessed[name] == "category"]:
        say(
            f"Values such as {profiles[measures[0]].example('measure')!r} are taken for categories "
            f"in {some_columns(measures)}. If they are amounts, remove the unit."
        )
    if serials := [name for name, x in profiles.items() if name != label and x.all_are("serial")]:
        say(
            f"Values such as {profiles[serials[0]].example('serial')!r} are taken for numbers in "
            f"{some_columns(serials)}. If they are a spreadsheet's dates, save them as dates, so "
            "that weekdays and seasons count too. If they are amounts, --numeric says so."
        )
    if guessed.get(label, "number") != "number":
        guessed[label] = "category"
    return guessed | dict.fromkeys(codes, "category")


def _guess_kind(profile: Profile) -> str:
    # A spreadsheet turns only those dates into numbers that fit its own order of day and month.
    if profile["date"] > profile["weak date"] and profile["serial"] == profile["no date"] > 0:
        return "date"
    if _mostly(profile, "number"):
        return "number"
    # 18.00.00 has the form of a date too.
    if profile.all_are("time") and (profile["impossible"] or not profile.all_are("date")):
        return "time"
    if _mostly(profile, "date"):
        return "timestamp" if profile["timed"] else "date"
    return "category"


def _mostly(profile: Profile, trait: str) -> bool:
    """Whether the other values are more likely mistakes than categories."""
    values, words = max(profile["value"], 1), profile.examples.get(f"no {trait}", [])
    sure = profile[trait] - profile[f"weak {trait}"]
    return profile[trait] >= 0.9 * values or (2 * sure > values and len(words) <= _FEW_WORDS)


def _are_codes(profile: Profile | None) -> bool:
    if not profile or profile["has ."] or profile["has ,"]:
        return False
    return bool(profile["code"]) and _mostly(profile, "number")


def _find_free_text(
    source: Source, names: list[str], profiles: dict[str, Profile]
) -> dict[str, str]:
    if source.has_types:  # where nothing else calls for a pass over all rows
        rows = source.rows
        sample = rows.limit(_SAMPLE_ROWS) if is_spark(rows) else rows[:_SAMPLE_ROWS]
        profiles = profiles_of(sample, dict.fromkeys(names, NO_AMOUNT))
    wordy = [x for x in names if 2 * profiles[x]["prose"] > profiles[x]["value"]]
    if wordy := [name for name in wordy if _guess_kind(profiles[name]) == "category"]:
        say(
            f"Values such as {profiles[wordy[0]].example('prose')[:40]!r} look like free text, so "
            f"words are learned from in {some_columns(wordy)}. If they are names of categories, "
            "give --categorical."
        )
    return dict.fromkeys(wordy, "text")


def _draft(source: Source, name: str, kind: str | None) -> Spelling | None:
    """A column that has a type of its own needs one only for the sake of --missing."""
    words, own = source.options.missing, source.kinds[name]
    if own == "string" and (kind == "number" or not source.has_types):
        return Spelling(kind or "category", missing=[*MISSING, *words])
    if own == "string" and words:
        return Spelling(kind or "category", missing=words)
    if own in kinds.NUMBERS and words:
        return Spelling(kind or "number", missing=[*MISSING, *words])
    return None


def _task_and_spelling(
    source: Source, name: str, draft: Spelling | None
) -> tuple[str, Spelling | None]:
    """Find out whether the label holds classes or amounts, and how it is read."""
    given = source.options
    if given.task == "regression" or (given.task and source.kinds[name] in kinds.NUMBERS):
        return given.task, draft
    if source.kinds[name] in kinds.NUMBERS:
        labels = _profile_labels(source, name, given.missing).examples.get("label", [])
        return _guess_task(name, list(map(float, labels))), draft
    if draft and draft.kind == "number":
        return _of_numbers(source, name, draft)
    if source.has_types or source.kinds[name] != "string":
        return "classification", draft
    # NA is also North America and sodium, so it is a class unless rows may lack a label.
    is_listed = name in map(source.find, given.categorical)
    kept = MISSING if is_listed else () if given.skip_unlabelled else ("na",)
    spelling = Spelling("category", missing=[x for x in MISSING if x not in kept] + given.missing)
    if word := kept and _profile_labels(source, name, spelling.missing).example("word"):
        say(
            f"{name!r} has the label {word!r}, which is kept as a class. If it means that there "
            f"is none, give --missing {word!r} --skip-unlabelled."
        )
    return "classification", spelling


def _of_numbers(source: Source, name: str, draft: Spelling) -> tuple[str, Spelling]:
    """Classes are numbers only if that keeps their text, so that 1.1 and 1.10 stay apart."""
    given, as_text = source.options, Spelling("category", missing=[*draft.missing, *NO_AMOUNT])
    profile = _profile_labels(source, name, as_text.missing)
    labels = profile.examples.get("label", [])
    amounts = draft.read(pa.array(labels, pa.string()), name, "UTC").drop_null()
    distinct, are_few = amounts.unique().to_pylist(), len(labels) <= _MOST_GUESSED_CLASSES
    if not profile["odd"] or name in map(source.find, given.numeric):
        return given.task or _guess_task(name, distinct), draft
    if given.task:
        return given.task, as_text
    are_codes = profile["code"] and (are_few or not draft.mark)
    if are_codes or (are_few and len(distinct) < len(amounts)):
        say(
            f"{name!r} has labels such as {profile.example('code', 'odd')!r}, which are taken for "
            "the names of classes. If they are amounts, give --task regression."
        )
        return "classification", as_text
    task = _guess_task(name, distinct) if are_few else "regression"
    return task, as_text if task == "classification" else draft


def _profile_labels(source: Source, name: str, missing: list[str]) -> Profile:
    return profiles_of(source.rows, {name: missing}, label_traits)[name]


def _guess_task(name: str, amounts: list[float]) -> str:
    if len(amounts) > _MOST_GUESSED_CLASSES or any(value % 1 for value in amounts):
        return "regression"
    if len(amounts) > 2:
        say(
            f"{name!r} has {len(amounts)} different whole numbers, which are taken for classes. If "
            "they are amounts, give --task regression."
        )
    return "classification"
