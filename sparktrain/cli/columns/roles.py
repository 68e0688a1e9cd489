"""What `train` takes each column for, by the flags and by what its text looks like."""

from __future__ import annotations

from dataclasses import dataclass

from sparktrain.cli.columns import labels
from sparktrain.cli.columns.conventions import require_kind, settled, try_on_examples
from sparktrain.cli.columns.conversion import profiles_of
from sparktrain.cli.job import JobConfig
from sparktrain.cli.notices import say, some_columns
from sparktrain.data import kinds
from sparktrain.errors import ConfigurationError
from sparktrain.files.source import Source
from sparktrain.runtime.spark.frames.summaries import is_spark
from sparktrain.tabular.spelling import Spelling
from sparktrain.tabular.text.profiles import MISSING, Profile

_SAMPLE_ROWS = 10_000
_FEW_WORDS = 3


@dataclass(frozen=True)
class Roles:
    """The columns of a fit, by their names in the file."""

    label: str
    weight: str
    task: str
    features: list[str]
    categorical: list[str]
    text: list[str]
    spellings: dict[str, Spelling]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self.features, self.label, self.weight])))


def choose_roles(source: Source, job: JobConfig) -> Roles:
    label, weight = source.find(job.label), job.weight and source.find(job.weight)
    told = _told_kinds(source, job)
    features = _features(source, job, [*told], {label, weight})
    told |= {weight: "number"} if weight else {}
    told |= {label: "number"} if job.task == "regression" else {}
    names = [name for name in (*features, label, weight) if name]
    texts = [name for name in names if source.kinds[name] == "string"]
    missing = [*MISSING, *job.missing]

    looked_at = [x for x in texts if told.get(x, "" if source.has_types else "number") == "number"]
    profiles = profiles_of(source.rows, dict.fromkeys(looked_at, missing))
    found = told | _guessed_kinds({x: profiles[x] for x in profiles if x not in told}, label)
    found |= _free_text(source, [x for x in texts if x not in (*told, label)], profiles)
    for name, profile in profiles.items():
        if found[name] not in ("category", "text"):
            require_kind(name, found[name], profile, guessed=name not in told)

    drafts = _drafts(source, names, found, job)
    spellings = settled(drafts, profiles, source.options)
    if is_spark(source.rows):
        try_on_examples(spellings, profiles)
    task, spelling = labels.task_and_spelling(source, label, spellings.pop(label, None), job)
    spellings |= {label: spelling} if spelling else {}
    coded = [name for name in features if name in told or _are_codes(profiles.get(name))]
    return Roles(
        label=label,
        weight=weight,
        task=task,
        features=features,
        categorical=[name for name in coded if found[name] == "category"],
        text=[name for name in features if found.get(name) == "text"],
        spellings=spellings,
    )


def _told_kinds(source: Source, job: JobConfig) -> dict[str, str]:
    told: dict[str, str] = {}
    listed = {"category": job.categorical, "number": job.numeric, "text": job.text}
    for kind, names in listed.items():
        for name in map(source.find, names):
            if told.setdefault(name, kind) != kind:
                raise ConfigurationError(
                    f"Column {name!r} is in two of --categorical, --numeric and --text. Choose one."
                )
    if told.get(label := source.find(job.label)) == "text":
        raise ConfigurationError(f"The label {label!r} can't be free text. Take it out of --text.")
    return told


def _features(source: Source, job: JobConfig, told: list[str], others: set[str]) -> list[str]:
    """A column that is given a role is a feature, also if --features leaves it out."""
    left_out = others | set(map(source.find, job.ignore))
    chosen = list(map(source.find, job.features)) or [x for x in source.kinds if x not in left_out]
    return list(dict.fromkeys([*chosen, *(name for name in told if name not in left_out)]))


def _guessed_kinds(profiles: dict[str, Profile], label: str) -> dict[str, str]:
    guessed = {name: _guessed_kind(profile) for name, profile in profiles.items()}
    if codes := [name for name in profiles if name != label and _are_codes(profiles[name])]:
        say(
            f"Values such as {profiles[codes[0]].example('code')!r} look like codes, so they are "
            f"taken for categories in {some_columns(codes)}. If they are amounts, give --numeric."
        )
    if guessed.get(label, "number") != "number":
        guessed[label] = "category"
    return guessed | dict.fromkeys(codes, "category")


def _guessed_kind(profile: Profile) -> str:
    if _mostly(profile, "number"):
        return "number"
    # 18.00.00 has the form of a date too.
    if profile.all_are("time") and (profile["impossible"] or not profile.all_are("date")):
        return "time"
    if _mostly(profile, "date"):
        return "timestamp" if profile["timed"] else "date"
    return "category"


def _mostly(profile: Profile, trait: str) -> bool:
    """Then the other values are more likely mistakes than categories."""
    share = profile[trait] / max(profile["value"], 1)
    words = profile.examples.get(f"no {trait}", [])
    return share >= 0.9 or (share > 0.5 and len(words) <= _FEW_WORDS)


def _are_codes(profile: Profile | None) -> bool:
    if not profile or profile["has ."] or profile["has ,"]:
        return False
    return bool(profile["code"]) and _mostly(profile, "number")


def _free_text(source: Source, names: list[str], profiles: dict[str, Profile]) -> dict[str, str]:
    if source.has_types:  # where nothing else calls for a pass over all rows
        profiles = profiles_of(source.rows.limit(_SAMPLE_ROWS), dict.fromkeys(names, ()))
    wordy = [x for x in names if 2 * profiles[x]["prose"] > profiles[x]["value"]]
    wordy = [name for name in wordy if _guessed_kind(profiles[name]) == "category"]
    if wordy:
        say(
            f"Values such as {profiles[wordy[0]].example('prose')[:40]!r} look like free text, so "
            f"words are learned from in {some_columns(wordy)}. If they are names of categories, "
            "give --categorical."
        )
    return dict.fromkeys(wordy, "text")


def _drafts(
    source: Source, names: list[str], found: dict[str, str], job: JobConfig
) -> dict[str, Spelling]:
    """A column that has a type of its own needs one only for the sake of --missing."""
    drafts = {}
    for name in names:
        is_text, kind = source.kinds[name] == "string", found.get(name, "category")
        if is_text and (kind == "number" or not source.has_types):
            drafts[name] = Spelling(kind, missing=[*MISSING, *job.missing])
        elif is_text and job.missing:
            drafts[name] = Spelling(kind, missing=job.missing)
        elif source.kinds[name] in kinds.NUMBERS and job.missing:
            kind = found.get(name, "number")
            drafts[name] = Spelling(kind, missing=[*MISSING, *job.missing])
    return drafts
