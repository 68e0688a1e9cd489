"""Reading a file for a model as that model's own training data was read."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from sparktrain.data import kinds
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.files.conventions import complete_spellings, require_kind
from sparktrain.files.conversion import Conversion
from sparktrain.files.on_spark import SparkReader
from sparktrain.files.options import TableOptions, name_key, say, some_columns
from sparktrain.files.profiles import profiles_of
from sparktrain.files.roles import Roles
from sparktrain.files.source import Source, read
from sparktrain.model import Model
from sparktrain.tabular.columns import (
    CategoryColumn,
    Column,
    DateColumn,
    IgnoredColumn,
    NumberColumn,
    TextColumn,
)
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.spelling import MISSING, NO_AMOUNT, Spelling
from sparktrain.tabular.text import dates


def read_for_scoring(
    spark: SparkReader, given: TableOptions, model: Model, *, labelled: bool
) -> tuple[Source, Conversion]:
    if table := model.fitted.table:
        expected: list[Column] = [*table.used, table.label] if labelled else [*table.used]
        source = read(spark, given, [one.name for one in expected], _width(table))
        conversion = conversion_for(expected, source, table.time_zone)
        group = labelled and model.fitted.columns.group
        return source, conversion.with_ids(group, source) if group else conversion
    columns = model.fitted.columns
    encoding, classes = columns.encoding, columns.facts.classes
    labels = columns.label_columns if labelled else {}
    ids = {x for name in encoding.vocabularies for x in encoding.sources[name]}
    ids -= set(encoding.never_null)  # a whole number is the same id as its text
    ids |= {x for name, x in labels.items() if name in columns.label_vocabularies}
    raw = columns.facts.raw
    encoded = {x.name: x for one in encoding.tables.values() for x in one.used}
    expected = [
        encoded.get(x) or (TextColumn if x in raw else NumberColumn)(name=x)
        for x in encoding.columns
    ]
    zone = next((one.time_zone for one in encoding.tables.values()), "UTC")
    for x in labels.values():
        kind = CategoryColumn if classes.get(x) else NumberColumn
        expected.append(kind(name=x, values=classes.get(x) or ()))
    source = read(spark, given, [one.name for one in expected])
    conversion = conversion_for([one for one in expected if one.name not in ids], source, zone)
    # Ids pass as they are, and so a gap stays a null.
    sources = {one.name: source.find(one.name) for one in expected}
    return source, replace(conversion, sources=sources)


def read_for_training(
    spark: SparkReader, given: TableOptions, initial: Model
) -> tuple[Source, Roles]:
    """The initial model has settled the roles of the columns, and how they are read."""
    if not (table := initial.fitted.table):
        raise ConfigurationError("--initial needs a model of a table, such as `train` makes.")
    task = "regression" if table.classes is None else "classification"
    if given.task not in ("", task):
        raise ConfigurationError(f"--task is {given.task}, but the initial model is for {task}.")
    label = replace(table.label, name=given.label or table.label.name)
    expected = [*table.used, label]
    weight = given.weight or initial.fitted.columns.weight or ""
    if weight and weight not in table.columns:
        expected.append(NumberColumn(name=weight))
    source = read(spark, given, [one.name for one in expected], _width(table))
    _check_flags(source, table, source.find(label.name))
    # The columns that the model ignores may say something by now.
    chosen = set(map(source.find, given.features)) or source.kinds.keys()
    offered = {name_key(name): name for name in chosen - set(map(source.find, given.ignore))}
    retried = [
        one
        for one in table.of_role(IgnoredColumn)
        if (name := offered.pop(name_key(one.name), None))
        if one.spelling or source.kinds[name] == one.kind
    ]
    conversion = conversion_for([*retried, *expected], source, table.time_zone)
    new = [x for x in source.kinds if name_key(x) in offered and x not in conversion.columns]
    others = given.time, given.group or initial.fitted.columns.group or ""
    new = [name for name in new if name_key(name) not in map(name_key, others)]
    if new and not given.features:
        say(f"The initial model lacks {some_columns(new)}, so nothing is learned from that.")
    features = [*table.columns, *(one.name for one in retried)]
    own = {in_file: name for name, in_file in conversion.sources.items()}
    offset = given.offset and own.get(source.find(given.offset), given.offset)
    return source, Roles(label.name, weight, task, features, [], [], conversion, offset=offset)


def conversion_for(expected: list[Column], source: Source, time_zone: str) -> Conversion:
    sources = {one.name: source.find(one.name) for one in expected}
    readable = ["string", *(kinds.NUMBERS if source.options.missing else ())]
    drafts = {
        one.name: draft
        for one in expected
        if source.kinds[sources[one.name]] in readable and (draft := _draft(one, source))
    }
    texts = (name for name in drafts if source.kinds[sources[name]] == "string")
    parsed = [name for name in texts if drafts[name].kind not in ("category", "text")]
    found = profiles_of(source.rows, {sources[x]: [*drafts[x].missing, *NO_AMOUNT] for x in parsed})
    profiles = {name: found[sources[name]] for name in parsed}
    for name, column in ((one.name, one) for one in expected if one.name in profiles):
        require_kind(name, drafts[name].kind, profile := profiles[name])
        if not (isinstance(column, DateColumn) and profile["date"]):
            continue
        # Saving a file again may drop a date's century, or its time.
        if profile["short year"] and not set(years := column.years) <= set(dates.SHORT_YEARS):
            raise DataError(
                f"In column {name!r}, {profile.example('short year')!r} could be of either "
                f"century, since training had the years {years[0]} to {years[-1]}. Write years "
                "with four digits."
            )
        if column.has_times and not profile["timed"]:
            say(f"Column {name!r} had times of day in training. Now they are missing, so 00:00.")
    trained = {one.name for one in expected if one.spelling}
    return Conversion(sources, complete_spellings(source, drafts, profiles, trained), time_zone)


def _draft(column: Column, source: Source) -> Spelling | None:
    """A word that the model knows as a value is missing only if a flag says so."""
    known = {str(value).lower() for value in column.values}
    usual, told = [word for word in MISSING if word not in known], source.options.missing
    if stored := column.spelling:
        words = [*stored.missing, *([] if source.has_types else usual), *told]
        return replace(stored, missing=list(dict.fromkeys(words)))
    return Spelling(column.text_kind, missing=[*usual, *told]) if column.text_kind else None


def _width(table: TableEncoding) -> int:
    return getattr(table.all_features[0], "width", 0)


def _check_flags(source: Source, table: TableEncoding, label: str) -> None:
    """A job file that made the initial model may be used again as it is."""
    roles = {source.find(one.name): one.role for one in table.used}
    ignored = {name_key(one.name) for one in table.of_role(IgnoredColumn)}
    allowed: dict[str, Collection[str | None]] = {
        "features": set(roles.values()),
        "ignore": {None},
        "categorical": {"category", "tags"},
        "numeric": {"number", "offset"},
        "text": {"text"},
    }
    for flag, fitting in allowed.items():
        for name in map(source.find, getattr(source.options, flag)):
            if roles.get(name) not in fitting and name != label and name_key(name) not in ignored:
                taken = f"takes it for a {roles[name]}" if name in roles else "does not have it"
                raise ConfigurationError(
                    f"--{flag} lists {name!r}, but the initial model {taken}. Leave it out of "
                    f"--{flag}, or train without --initial."
                )
