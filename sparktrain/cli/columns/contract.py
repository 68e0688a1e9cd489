"""Reading a file for a model as that model's own training data was read."""

from __future__ import annotations

import datetime
from dataclasses import replace

from sparktrain.cli.columns.conventions import require_kind, settled, try_on_examples
from sparktrain.cli.columns.conversion import Conversion, profiles_of
from sparktrain.cli.notices import say
from sparktrain.data import kinds
from sparktrain.errors import DataError
from sparktrain.files.source import Source
from sparktrain.model import Model
from sparktrain.runtime.spark.frames.summaries import is_spark
from sparktrain.tabular.columns.base import Json as Spec
from sparktrain.tabular.spelling import TYPES, Spelling
from sparktrain.tabular.text import dates
from sparktrain.tabular.text.profiles import MISSING, Profile

_EPOCH = datetime.date(1970, 1, 1)


def specs_of(model: Model, *, labelled: bool) -> list[Spec]:
    """The columns that it reads. Any other model's are described as a table's would be."""
    if table := model.fitted.table:
        return [x.to_json() for x in [*table.used, *[table.label] * labelled]]
    facts, labels = model.fitted.columns.facts, model.fitted.columns.label_columns.values()
    roles = dict.fromkeys(facts.raw, "text")
    roles |= {one.column: "text" for one in model.vocabularies.values()}  # ids stay as they are
    names = model.fitted.columns.encoding.columns
    specs: list[Spec] = [{"name": name, "role": roles.get(name, "number")} for name in names]
    for name in labels if labelled else ():
        classes = facts.classes.get(name)
        specs.append({"name": name, "role": "category" if classes else "number", "values": classes})
    return specs


def conversion_for(columns: list[Spec], source: Source, time_zone: str) -> Conversion:
    specs = {spec["name"]: spec for spec in columns}
    sources = {name: source.find(name) for name in specs}
    is_text = {name: source.kinds[column] == "string" for name, column in sources.items()}
    drafts = {
        name: draft
        for name, spec in specs.items()
        if is_text[name]
        or (source.options.missing and source.kinds[sources[name]] in kinds.NUMBERS)
        if (draft := _draft(spec, source))
    }
    parsed = [x for x in drafts if is_text[x] and drafts[x].kind not in ("category", "text")]
    found = profiles_of(source.rows, {sources[name]: drafts[name].missing for name in parsed})
    profiles = {name: found[sources[name]] for name in parsed}
    for name, profile in profiles.items():
        require_kind(name, drafts[name].kind, profile)
        _check_dates(specs[name], profile)
    trained = {name for name, spec in specs.items() if "spelling" in spec}
    spellings = settled(drafts, profiles, source.options, trained)
    if is_spark(source.rows):
        try_on_examples(spellings, profiles)
    return Conversion(sources, spellings, time_zone)


def _draft(spec: Spec, source: Source) -> Spelling | None:
    """A word that the model knows as a value is missing only if a flag says so."""
    known = {str(value).lower() for value in spec.get("values") or spec.get("classes") or ()}
    usual = [word for word in MISSING if word not in known]
    if "spelling" in spec:
        stored = Spelling(**spec["spelling"])
        words = stored.missing if source.has_types else [*stored.missing, *usual]
        return replace(stored, missing=list(dict.fromkeys([*words, *source.options.missing])))
    kind = _kind(spec)
    return Spelling(kind, missing=[*usual, *source.options.missing]) if kind in TYPES else None


def _kind(spec: Spec) -> str:
    if spec["role"] == "target":
        return "number"
    if spec["role"] == "class":
        return spec["type"] if spec["type"] in ("number", "date") else "category"
    return spec["role"]


def _check_dates(spec: Spec, profile: Profile) -> None:
    """Saving a file again may drop a date's century, or its time."""
    if spec["role"] not in ("date", "timestamp") or not profile["date"]:
        return
    name, days = spec["name"], spec["edges"][0]
    first, last = ((_EPOCH + datetime.timedelta(days[at])).year for at in (0, -1))
    if profile["short year"] and not (first in dates.SHORT_YEARS and last in dates.SHORT_YEARS):
        raise DataError(
            f"In column {name!r}, {profile.example('short year')!r} could be of either century, "
            f"since training had the years {first} to {last}. Write years with four digits."
        )
    if spec["role"] == "timestamp" and not profile["timed"] and len(spec["edges"][-1]) > 1:
        say(f"Column {name!r} had times of day in training. Now it has none, so they are 00:00.")
