"""How replicas' changes to a network's buffers become one, under either strategy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparktrain._util.arrays import Array, VariableAggregation, difference
from sparktrain.collective import Group, MirroredVariable, PerDevice
from sparktrain.errors import ConfigurationError
from sparktrain.fit.spec import TrainingSpec


@dataclass(frozen=True)
class BufferRule:
    """The rule for all buffers of one aggregation and dtype.

    A replica's *update* is its change to the buffer, so that overlapping rounds add up. Where one
    replica decides a float or a boolean, it is the new value, which a change couldn't give exactly.
    """

    aggregation: VariableAggregation
    dtype: np.dtype

    @property
    def is_additive(self) -> bool:
        combines = self.aggregation in (VariableAggregation.SUM, VariableAggregation.MEAN)
        return combines or self.dtype.kind in "iu"

    @property
    def update_dtype(self) -> np.dtype:
        return np.dtype(np.int64) if self.dtype.kind in "iu" else self.dtype

    def update(self, before: Array, after: Array) -> Array:
        if not self.is_additive:
            return after.copy()
        return difference(after.astype(self.update_dtype), before.astype(self.update_dtype))

    def check_change(self, names: Sequence[str], replicas: int) -> None:
        """Refuse a change of these buffers that can't be combined over so many `replicas`."""
        if self.aggregation is VariableAggregation.NONE and replicas > 1:
            raise ConfigurationError(
                f"The buffer {' or '.join(map(repr, names))} changed in a fit of {replicas} "
                "replicas, but its aggregation is NONE. Choose SUM, MEAN or ONLY_FIRST_REPLICA."
            )

    def term(self, update: Array, share: float, *, is_first: bool) -> Array | None:
        """What a worker adds to an accumulator, which can only sum. See `apply`."""
        if self.aggregation is VariableAggregation.MEAN:
            return update * share
        if self.aggregation is VariableAggregation.SUM or is_first:
            return update
        return None

    def apply(self, value: Array, total: Array, shares: float) -> Array:
        """The buffer after the `total` of all workers' terms, whose shares add up to `shares`."""
        if self.aggregation is VariableAggregation.MEAN:
            total = total / shares
        if self.is_additive:
            total = value.astype(self.update_dtype) + total
        return np.asarray(total).astype(self.dtype)


def buffer_rules(spec: TrainingSpec) -> dict[str, BufferRule]:
    rules = {}
    for name, buffer in spec.buffers.items():
        dtype, aggregation = buffer.first_value(spec.dtype).dtype, buffer.aggregation
        kinds = {VariableAggregation.MEAN: "f", VariableAggregation.SUM: "iuf"}
        if dtype.kind not in kinds.get(aggregation, "biuf"):
            raise ConfigurationError(
                f"The buffer {name!r} holds {dtype}, which has no {aggregation.name}. Give it "
                "floats, or another aggregation."
            )
        rules[name] = BufferRule(aggregation, dtype)
    return rules


def differ(before: Array, after: Array) -> bool:
    """Compare two arrays by their bits, so that a NaN equals itself."""
    return before.tobytes() != after.tobytes()


class _Kind(NamedTuple):
    """The buffers that have one rule, end to end."""

    rule: BufferRule
    names: list[str]
    variable: MirroredVariable
    committed: Array  # the variable's value, where the replicas are
    copies: list[Array]  # one for each replica


class Buffers:
    """A worker's buffers. Those with one rule share a `MirroredVariable`, and one collective.

    Each replica works on its own copy, which `commit` combines with the others.

    Args:
        upload: Copies an array to the replicas' GPU. The buffers then visit the host only to be
            combined with those of other replicas.

    Attributes:
        views: For each replica, its copy of each buffer.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        group: Group,
        replicas: int = 1,
        upload: Callable[[Array], Array] | None = None,
    ) -> None:
        self._group, self._all_replicas = group, group.size * replicas
        self._stays_on_gpu = upload is not None and self._all_replicas == 1
        by_rule: dict[BufferRule, dict[str, Array]] = {}
        for name, rule in buffer_rules(spec).items():
            by_rule.setdefault(rule, {})[name] = spec.buffers[name].first_value(spec.dtype)
        self._kinds: list[_Kind] = []
        self.views: list[dict[str, Array]] = [{} for _ in range(replicas)]
        for rule, values in by_rule.items():
            flat = np.concatenate([value.reshape(-1) for value in values.values()])
            first = flat.astype(rule.update_dtype)
            variable = MirroredVariable(
                first, aggregation=rule.aggregation, group=group, replicas=replicas
            )
            committed, *copies = (
                upload(flat) if upload else flat.copy() for _ in range(replicas + 1)
            )
            self._kinds.append(_Kind(rule, list(values), variable, committed, copies))
            start = 0
            for name, value in values.items():
                for views, copy in zip(self.views, copies, strict=True):
                    views[name] = copy[start : start + value.size].reshape(value.shape)
                start += value.size

    def publish(self) -> None:
        """Pass on to all replicas what has been written into the first one's `views`."""
        for kind in self._kinds:
            kind.committed[:] = kind.copies[0]
            if not self._stays_on_gpu:
                kind.variable.assign(np.asarray(kind.committed).astype(kind.rule.update_dtype))
        self.roll_back()

    def commit(self, rows: Sequence[int], all_rows: int, first_rank: int = 0) -> None:
        """Combine the copies of all ranks' replicas. This rank's had these `rows`.

        A mean is weighted by rows, and the first replica is that of `first_rank`, which had some.
        """
        for kind in self._kinds if all_rows else ():
            if self._stays_on_gpu:
                kind.committed[:] = kind.copies[0]
            else:
                self._combine(kind, rows, all_rows, first_rank)
        self.roll_back()

    def roll_back(self) -> None:
        for kind in self._kinds:
            for copy in kind.copies:
                copy[:] = kind.committed

    @contextlib.contextmanager
    def undone_by(self, error: type[Exception]) -> Iterator[None]:
        """If the block raises `error`, what it has committed is undone."""
        before = [kind.committed.copy() for kind in self._kinds]
        try:
            yield
        except error:
            for kind, value in zip(self._kinds, before, strict=True):
                kind.copies[0][:] = value
            self.publish()
            raise

    def _combine(self, kind: _Kind, rows: Sequence[int], all_rows: int, first_rank: int) -> None:
        rule, variable = kind.rule, kind.variable
        before, copies = np.asarray(kind.committed), list(map(np.asarray, kind.copies))
        if rule.aggregation is VariableAggregation.NONE:
            if not any(differ(before, copy) for copy in copies):
                return
            rule.check_change(kind.names, self._all_replicas)
        elif rule.dtype == bool:  # a mask seldom changes, and then costs next to no traffic
            changed = any(differ(before, copy) for copy in copies)
            if not self._group.all_reduce(np.array([changed], np.int64))[0]:
                return
        if rule.aggregation is VariableAggregation.ONLY_FIRST_REPLICA and first_rank:
            self._group.broadcast(copies[0], first_rank)
        updates = [rule.update(before, copy) for copy in copies]
        if rule.aggregation is VariableAggregation.MEAN:
            for update, own in zip(updates, rows, strict=True):
                update *= own * self._all_replicas / all_rows
        (variable.assign_add if rule.is_additive else variable.assign)(PerDevice(updates))
        kind.committed[:] = variable.read().astype(rule.dtype, copy=False)
