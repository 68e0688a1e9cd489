"""What the fits of all estimators share: reading the rows, splitting them, and training."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparktrain._util.checks import one_of
from sparktrain.data.schema import Field, Schema
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.ml.held_out.seen import SEEN_ROWS, SeenRows
from sparktrain.ml.held_out.split import HoldOut, Split
from sparktrain.ml.held_out.times import check_time_column
from sparktrain.ml.options import Options, build, option_names
from sparktrain.ml.trials import SharedRows, checkpoint_folder
from sparktrain.model import Model, load
from sparktrain.runtime.base import Runtime
from sparktrain.runtime.frame import Frame
from sparktrain.runtime.slots import default_slots
from sparktrain.strategies.base import Strategy, default_workers
from sparktrain.strategies.choice import choose_strategy
from sparktrain.strategies.distbelief.strategy import DistBelief
from sparktrain.strategies.ring.strategy import RingAllReduce
from sparktrain.tabular.defaults import BATCH_ROWS_PER_WORKER, Defaults, defaults_for
from sparktrain.tabular.fitting.features import fields_of, rows_of
from sparktrain.tabular.fitting.rows import KeyedRows
from sparktrain.tabular.groups import GroupDefaults
from sparktrain.trainer import Trainer, rows_to_stage

_STRATEGIES = {"ringallreduce": RingAllReduce, "ring": RingAllReduce, "distbelief": DistBelief}


@dataclass(frozen=True)
class EstimatorFit:
    """One fit, whose rows have been read.

    Attributes:
        checkpoint: Its own folder.
        rows_key: It is equal for fits that have the same `keyed` rows.
        finish: As `StagedRows` has it.
    """

    shared: SharedRows
    options: Options
    keyed: KeyedRows
    defaults: Defaults
    checkpoint: str | None
    rows_key: Hashable
    finish: Callable[[Model], Model] | None = None

    @property
    def batch_size(self) -> int:
        return self.options.batchSize or self.defaults.batch_size()

    @property
    def strategy(self) -> Strategy:
        # A worker needs enough rows and, if those come in groups, two of them.
        rows = self.batch_size * self.keyed.count // self.examples
        rows = min(rows, self.batch_size * BATCH_ROWS_PER_WORKER // 2)
        return strategy_for(self.shared.frame.runtime, self.options, rows, self.keyed.count)

    @property
    def group(self) -> str | None:
        """The column by which a ranker's rows stay together."""
        name = self.options.groupCol
        return self.shared.frame.schema[name].name if name else None

    @property
    def examples(self) -> int:
        """What a batch is made of: the rows, or a ranker's groups."""
        defaults = self.defaults
        return defaults.groups if isinstance(defaults, GroupDefaults) else self.keyed.count

    def split(
        self,
        features: Sequence[str],
        initial: Model | None,
        *,
        choices: Sequence[float] = (),
        ids: Sequence[str] = (),
        usual_fraction: float = 0.0,
        members: int = 1,
    ) -> Split:
        """Hold rows out. Each feature has so many `choices`, and the `ids` are no amounts.

        Rows with the same value in the column `group` stay together, and are known by that value.
        """
        group = self.group
        by_copy = not group and self.keyed.repeats_by_nature(choices)
        schema, knows_rows = self.shared.frame.schema, self.defaults.knows_seen_rows
        if group:  # hashes of an earlier fit's other group column would cut these groups
            features = ids = [group]
            schema = Schema([schema[group]])
        if initial is None:
            seen = SeenRows.none_yet(schema, features, ids, by_copy=by_copy)
        else:
            record = initial.fitted.parts.get(SEEN_ROWS, {}) if knows_rows else {}
            seen = SeenRows(**record).for_rows_of(schema)
        given = self.options.validationFraction
        hold_out = HoldOut(
            keyed=self.keyed,
            options=self.options,
            seen=seen,
            goes_on=initial is not None and knows_rows,
            copies_alike=self.defaults.keeps_copies_together and not by_copy,
            fraction=usual_fraction if given is None else given,
            members=members,
            fold_share=self.defaults.fold_share(members),
            group=group,
        )
        key = "split", self.rows_key, self.options.rows_key(), members
        return self.shared.once(key, lambda _: hold_out.split())

    def train(self, trainer: Trainer, split: Split, features: Any, **schedule: Any) -> Model:
        options, schema = self.options, self.shared.frame.schema

        def stage(resources: contextlib.ExitStack) -> Any:
            rows = rows_to_stage(
                trainer,
                split.train,
                features=features,
                label=schema[options.labelCol].name,
                weight=schema[options.weightCol].name if options.weightCol else None,
                validation=split.validation,
                group=self.group,
            )
            resources.callback(rows.close)
            return replace(rows, model_parts=split.parts)

        staged = self.shared.once(("staged", id(split), trainer.spec.seed), stage)
        schedule.setdefault("checkpoint", self.checkpoint)
        return trainer.fit(
            replace(staged, finish=self.finish),
            batch_size=self.batch_size,
            callbacks=options.callbacks or (),
            verbose=options.verbose is not False,
            **schedule,
        )


@contextlib.contextmanager
def read_rows(
    shared: SharedRows, options: Options, features: Sequence[str], *, builds: bool
) -> Iterator[EstimatorFit]:
    """Check the options, and then read the rows and take the checkpoints' folder.

    `builds` says that the fit will build a new network for the table.
    """
    frame, skips = shared.frame, options.handleInvalid == "skip"
    options.check()
    strategy_for(frame.runtime, options, 1, 1)
    check_time_column(frame.schema, options)
    splits_by = options.validationIndicatorCol or options.timeCol
    others = filter(None, (options.labelCol, options.weightCol, options.groupCol, splits_by))
    names = list(dict.fromkeys(one.name for one in frame.schema.readable([*features, *others])))

    def read(resources: contextlib.ExitStack) -> KeyedRows:
        rows = rows_of(frame).without_gaps(names) if skips else rows_of(frame)
        return rows.with_keys(names, len(features), options.seed, resources)

    with frame.runtime.supervised():
        keyed = shared.once(key := (*names, len(features), skips, options.seed), read)
        if not keyed.count:
            raise DataError("The training DataFrame has no rows. Check the filters that made it.")
        with checkpoint_folder(options, keyed.fingerprint) as folder:
            defaults = defaults_for(keyed.count, folder, builds=builds)
            ready = shared.once((key, defaults), lambda it: keyed.prepare(defaults, it))
            yield EstimatorFit(shared, options, ready, defaults, folder, (key, defaults))


def feature_fields(schema: Schema, options: Options) -> list[Field]:
    """Ids, texts and an offset are features even if `featuresCols` lacks them."""
    more = [*(options.categoricalCols or ()), *(options.textCols or ())]
    more += [options.offsetCol] if options.offsetCol else []
    names = options.featuresCols or [options.featuresCol]
    if more and not options.featuresCols and "featuresCol" not in options.given:
        names = [name for name in names if name in schema]
    fields = fields_of(schema, [*names, *more])
    if (label := schema[options.labelCol].name) in fields:
        raise ConfigurationError(f"The label {label!r} is among the features. Leave it out.")
    return list(fields.values())


def initial_model(frame: Frame, options: Options) -> Model | None:
    if isinstance(options.initial, str):
        return load(options.initial, trust=frame.runtime.settings.trust)
    return options.initial


def strategy_for(runtime: Runtime, options: Options, batch_size: int, rows: int) -> Strategy:
    name = one_of("strategy", options.strategy.lower(), ("auto", *_STRATEGIES))
    given, platform = dict(options.strategyOptions or {}), runtime.platform
    kind, workers = _STRATEGIES.get(name), options.numWorkers
    if kind is None:
        chosen, why = choose_strategy(runtime)
        kind = type(chosen)
        if chosen.workers:  # no more can run here
            workers = chosen.workers
            runtime.notify(why)
    # Under dynamic allocation, programs count on "auto" to take DistBelief's options.
    own_options = option_names(DistBelief) - option_names(RingAllReduce)
    drops_ranks = given.get("stragglers") and given.get("replicas", 1) == 1
    if (
        name == "auto"
        and platform.allocates_dynamically
        and (drops_ranks or own_options & {*given})
    ):
        kind = DistBelief
    workers = workers or default_workers(
        platform,
        default_slots(runtime),
        batch_size,
        None if platform.is_spark else rows,  # a local worker is a process that has to be started
        batch_rows_per_worker=BATCH_ROWS_PER_WORKER,
    )
    return build(kind, {"workers": workers} | given)
