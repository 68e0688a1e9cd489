"""The fit of the estimators of raw tables, as a function that imports no pyspark."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sparktrain import nn, optim, triggers
from sparktrain._util.checks import one_of
from sparktrain.data.schema import Schema
from sparktrain.errors import DataError
from sparktrain.ml.calibration import calibration_for
from sparktrain.ml.fit import EstimatorFit, feature_fields, initial_model, read_rows
from sparktrain.ml.held_out.phases import train_in_two_phases
from sparktrain.ml.initial import Initial
from sparktrain.ml.options import Options, build
from sparktrain.ml.ranking import relevance_label, with_group_defaults, with_useful_groups
from sparktrain.ml.regression import objective_of, survey, with_objective
from sparktrain.ml.trials import SharedRows
from sparktrain.model import Model
from sparktrain.optim.layerwise import LayerwiseOptimizer
from sparktrain.tabular import defaults as usual
from sparktrain.tabular.columns import (
    CategoryColumn,
    ClassLabel,
    Column,
    Feature,
    Label,
    OffsetColumn,
    Rules,
    TagsColumn,
    label_for,
)
from sparktrain.tabular.columns.base import Summary
from sparktrain.tabular.columns.labels import RelevanceLabel
from sparktrain.tabular.defaults import Defaults, FirstDefaults
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.fitting.features import features_to_fit, require_some_use
from sparktrain.tabular.fitting.summaries import MOST_CLASSES, Summarizer
from sparktrain.tabular.groups import GroupDefaults
from sparktrain.tabular.members import (
    WithFolds,
    beside_offset,
    loss_for,
    member_count,
    metrics_for,
    network_count,
    without_offset,
)
from sparktrain.trainer import Trainer

_METRIC_ALIASES = {"auc": "roc_auc", "areaunderroc": "roc_auc", "areaunderpr": "pr_auc"}
_MOST_FRACTIONAL_CLASSES = 50  # more labels than that, with decimals, are amounts
_CALLERS = 7  # from a function that warns, up to the user's call of an estimator's `fit`


def fit_table(data: Any, options: Options, *, classifies: bool) -> Model:
    """Encode the raw columns of `data`, and train a network that is made for them.

    `data` is a Spark DataFrame, a pandas frame or an Arrow table, or the `SharedRows` of one. With
    the option `groupCol`, the network learns to rank.
    """
    if not isinstance(data, SharedRows):
        with SharedRows(data).in_use() as shared:
            return fit_table(shared, options, classifies=classifies)
    schema, model = data.frame.schema, initial_model(data.frame, options)
    if initial := model and Initial(model, classifies=classifies, ranks=bool(options.groupCol)):
        options = initial.complete(options, schema)
        columns = initial.columns_to_fit(schema, options)
        objective_of(options)  # which refuses the Params of another
    else:
        columns = _columns_to_fit(schema, options, classifies=classifies)
    _optimizer(options, Defaults(1))  # which raises before any row is read
    _metric(options, columns[-1])
    with read_rows(data, options, [one.name for one in columns[:-1]], builds=not initial) as fit:
        columns[-1] = survey(fit, columns)
        fit = with_group_defaults(fit, columns[-1]) if fit.group else fit
        return _go_on(fit, columns, initial) if initial else _start(fit, columns)


def _columns_to_fit(schema: Schema, options: Options, *, classifies: bool) -> list[Any]:
    names = [field.name for field in feature_fields(schema, options)]
    features = features_to_fit(schema, names, options.categoricalCols or (), options.textCols or ())
    if options.groupCol:
        return [*features, relevance_label(schema, options)]
    if not classifies:
        return with_objective(features, schema, options)
    return [*features, label_for(schema[options.labelCol], classifies=True)]


def _start(fit: EstimatorFit, columns: Sequence[Column]) -> Model:
    options, defaults = fit.options, fit.defaults
    rules = Rules(fit.shared.frame.time_zone, not options.caseSensitive, exact=defaults.exact_keys)
    summaries = _summarize(fit, columns, rules, defaults)
    *features, label = (one.column for one in summaries)
    require_some_use([one for one in features if not isinstance(one, OffsetColumn)])
    encoding = _encoding(fit, features, label, rules, summaries)
    hidden = options.given_or("hiddenLayers", None)  # a loaded estimator may have an old default
    network = defaults.network(encoding, usual.Sizes(hidden, options.dropout, options.members))
    return _train(fit, beside_offset(network, encoding.label), encoding)


def _go_on(fit: EstimatorFit, columns: Sequence[Column], initial: Initial) -> Model:
    rules = initial.table.rules
    # New rows are summarized as the model's own were.
    defaults = fit.defaults if rules.exact else FirstDefaults(fit.keyed.count)
    *summaries, of_label = _summarize(fit, columns, rules, defaults)
    if not fit.defaults.grows_numbers:
        summaries, of_label = initial.of_values_only(summaries, of_label)
    initial = initial.in_units_of(of_label, fit.keyed.rows.frame)
    features = initial.grown_features(summaries, fit.options.maxCategories)
    used = [one for one in summaries if one.column is one.fitted]  # the others stay ignored
    encoding = _encoding(fit, features, initial.table.label.grow(of_label), rules, used)
    # In a dense table, weight decay would wear away the rows of the values that are absent.
    may_be_sparse = not issubclass(fit.options.optimizer_kind(fit.defaults), LayerwiseOptimizer)
    start = initial.grown(encoding, sparse=may_be_sparse and initial.lacks_values(summaries))
    return _train(fit, start.network, encoding, start)


def _summarize(
    fit: EstimatorFit, columns: Sequence[Column], rules: Rules, defaults: Defaults
) -> list[Summary]:
    rules, most = rules._replace(fold_widths=fit.defaults.folds_widths), fit.options.maxCategories
    summarizer = Summarizer(columns, rules, defaults, most)
    key = fit.rows_key, repr(summarizer.columns), defaults, most
    return fit.shared.once(key, lambda _: fit.keyed.rows.summarize(fit.keyed, summarizer))


def _encoding(
    fit: EstimatorFit,
    features: Sequence[Feature],
    label: Label,
    rules: Rules,
    summaries: Sequence[Summary],
) -> TableEncoding:
    """Give the summaries' warnings, check the label, and add what the options say."""
    options = fit.options
    for warning in filter(None, (one.warning for one in summaries)):
        warnings.warn(warning, stacklevel=_CALLERS)
    if isinstance(label, ClassLabel):
        _check_classes(label)
        label = label.with_thresholds(options.thresholds)
    if isinstance(label, RelevanceLabel):
        label = replace(label, k=options.k)
    label = replace(label, metric=_metric(options, label) if options.metric else None)
    strict, fold_widths = options.handleInvalid == "error", fit.defaults.folds_widths
    return TableEncoding.of(features, label, rules._replace(strict=strict, fold_widths=fold_widths))


def _check_classes(label: ClassLabel) -> None:
    name, classes, are_numbers = label.name, list(label.values), label.kind == "number"
    if len(classes) < 2:
        raise DataError(f"Column {name!r} has only the label {classes[0]!r}. Add other rows.")
    are_amounts = (
        are_numbers and len(classes) > _MOST_FRACTIONAL_CLASSES and "." in "".join(classes)
    )
    if are_amounts or len(classes) > MOST_CLASSES:
        raise DataError(
            f"Column {name!r} has {len(classes):,} or more different labels, such as "
            f"{classes[0]!r}. For an amount, use regression (NeuralRegressor)."
        )
    if are_numbers and classes != list(map(str, range(len(classes)))):
        warnings.warn(
            f"Column {name!r} has the labels {', '.join(classes[:10])}, but Spark's evaluators "
            "of probabilities take labels that count from 0, and score others wrongly. Use "
            "the fitted stage's model.evaluate, or number the labels from 0.",
            stacklevel=_CALLERS + 1,
        )


def _train(
    fit: EstimatorFit, network: nn.Module, encoding: TableEncoding, initial: Model | None = None
) -> Model:
    options, defaults, members = fit.options, fit.defaults, member_count(network)
    split = fit.split(
        encoding.columns,
        initial,
        choices=[one.choices for one in encoding.used],
        ids=[one.name for one in encoding.of_role(CategoryColumn, TagsColumn)],
        usual_fraction=defaults.held_out_fraction(),
        members=members,
    )
    if isinstance(encoding.label, RelevanceLabel):
        split = with_useful_groups(fit, split, encoding.label)
    patience = None if split.validation is None else options.given_or("patience", defaults.patience)
    special = usual.special_options(
        without_offset(network), encoding, fit.keyed.count, goes_on=initial is not None
    )
    optimizer_for = partial(_optimizer, options, defaults, special)
    trainer_with = partial(
        Trainer,
        network,
        loss=loss_for(encoding.label, network_count(network), options.classWeight),
        metrics=metrics_for(encoding.label, defaults.most_auc_classes),
        strategy=fit.strategy,
        seed=options.seed,
        micro_batch_size=defaults.micro_batch_size()
        if isinstance(defaults, GroupDefaults)
        else None,
    )
    trainer = trainer_with(optimizer=optimizer_for(patience))
    share = 1 - defaults.held_out_fraction() if members == 1 else 1
    validate, steps = defaults.checks(round(fit.examples * share), fit.batch_size)
    if split.gave_up:  # the weights are nearly right already
        steps //= 3
    until = usual.limit(options.epochs, steps, validated=bool(patience))
    if patience:
        until |= triggers.EarlyStopping(f"val_{encoding.label.metric or 'loss'}", patience=patience)
    features = WithFolds(encoding) if members > 1 else encoding
    fit = replace(fit, finish=calibration_for(encoding.label, split.validation, features))
    schedule = {"until": until, "validate": validate, "initial": initial}
    if split.all_rows is None:
        return fit.train(trainer, split, features, **schedule)
    going_on = trainer_with(optimizer=optimizer_for(is_second_phase=True))
    return train_in_two_phases(fit, (trainer, going_on), split, features, **schedule)


def _optimizer(
    options: Options,
    defaults: Defaults,
    special: Mapping[str, Mapping[str, float]] | None = None,
    patience: int | None = None,
    *,
    is_second_phase: bool = False,
) -> optim.Optimizer | dict[str, optim.Optimizer]:
    kind = options.optimizer_kind(defaults)
    goes_on = is_second_phase or options.initial is not None
    chosen = usual.optimizer_options(kind, defaults, patience, goes_on=goes_on)
    given = dict(options.optimizerOptions or {})
    if is_second_phase:  # a schedule has run its course, or watches the held-out rows
        given.pop("schedule", None)
    if options.learningRate is not None:
        given["lr"] = options.learningRate
    for_most = build(kind, chosen | given)
    if not special or kind is not optim.AdamWScheduleFree:
        return for_most
    own = {pattern: build(kind, {**chosen, **one, **given}) for pattern, one in special.items()}
    return own | {"*": for_most}


def _metric(options: Options, label: Label) -> str:
    name = (options.metric or "loss").lower()
    return one_of("metric", _METRIC_ALIASES.get(name, name), label.METRICS)
