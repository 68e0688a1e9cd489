"""How replicas' changes to a network's buffers become one, under either strategy."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparktrain._util.arrays import Array, VariableAggregation, difference
from sparktrain.collective import Group, MirroredVariable, PerDevice
from sparktrain.errors import ConfigurationError
from sparktrain.fit.spec import TrainingSpec
from sparktrain.state.training import Section, StateKey, StateSlice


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
        """Call this when one of `replicas` has changed one of the buffers."""
        if self.aggregation is VariableAggregation.NONE and replicas > 1:
            raise ConfigurationError(
                f"The buffer {' or '.join(map(repr, names))} changed in a fit of {replicas} "
                "replicas, but its aggregation is NONE. Choose SUM, MEAN or ONLY_FIRST_REPLICA."
            )

    def term(self, update: Array, share: float, *, is_first: bool) -> Array | None:
        """What a worker adds to an accumulator, which can only sum. See `applied`."""
        if self.aggregation is VariableAggregation.MEAN:
            return update * share
        if self.aggregation is VariableAggregation.SUM or is_first:
            return update
        return None

    def applied(self, value: Array, total: Array, shares: float) -> Array:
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
    """By their bits, so that a NaN equals itself."""
    return before.tobytes() != after.tobytes()


class _Kind(NamedTuple):
    """The buffers that have one rule, end to end."""

    rule: BufferRule
    names: list[str]
    variable: MirroredVariable
    copies: list[Array]  # one for each replica

    def committed(self) -> Array:
        return self.variable.read().astype(self.rule.dtype, copy=False)


class Buffers:
    """A worker's buffers. Those with one rule share a `MirroredVariable`, and one collective.

    Each replica works on its own copy, which `commit` combines with the others.

    Attributes:
        views: For each replica, its copy of each buffer.
        flat: For each rule, and then for each replica, the array that those are views of.
    """

    def __init__(self, spec: TrainingSpec, group: Group, replicas: int) -> None:
        self._group, self._replicas = group, replicas
        self._all_replicas = group.size * replicas
        by_rule: dict[BufferRule, dict[str, Array]] = {}
        for name, rule in buffer_rules(spec).items():
            by_rule.setdefault(rule, {})[name] = spec.buffers[name].first_value(spec.dtype)
        self._kinds = [self._kind(rule, values, group) for rule, values in by_rule.items()]
        self._shapes = {name: x.shape for values in by_rule.values() for name, x in values.items()}
        self.flat = [kind.copies for kind in self._kinds]
        self.views = self.views_of(self.flat)

    def views_of(self, flat: Sequence[Sequence[Array]]) -> list[dict[str, Array]]:
        """`views`, of other arrays that are laid out as `flat`."""
        found: list[dict[str, Array]] = [{} for _ in range(self._replicas)]
        for kind, copies in zip(self._kinds, flat, strict=True):
            start = 0
            for name in kind.names:
                stop = start + math.prod(self._shapes[name])
                for views, copy in zip(found, copies, strict=True):
                    views[name] = copy[start:stop].reshape(self._shapes[name])
                start = stop
        return found

    def slices(self) -> Iterator[StateSlice]:
        for name, view in self.views[0].items():
            yield StateSlice.whole(StateKey(Section.WEIGHTS, name), view)

    def publish(self) -> None:
        """Mirror what has been written into `slices`."""
        for kind in self._kinds:
            kind.variable.assign(kind.copies[0].astype(kind.rule.update_dtype))
        self.roll_back()

    def commit(self, rows: Sequence[int], all_rows: int, first_rank: int = 0) -> None:
        """`rows` are each replica's. A mean is by those, and the first replica is one with some."""
        for kind in self._kinds:
            rule, before = kind.rule, kind.committed()
            if not all_rows or not self._may_have_changed(kind, before):
                continue
            if rule.aggregation is VariableAggregation.NONE:
                rule.check_change(kind.names, self._all_replicas)
            if rule.aggregation is VariableAggregation.ONLY_FIRST_REPLICA and first_rank:
                self._group.broadcast(kind.copies[0], first_rank)
            updates = [rule.update(before, copy) for copy in kind.copies]
            if rule.aggregation is VariableAggregation.MEAN:
                for update, own in zip(updates, rows, strict=True):
                    update *= own * self._all_replicas / all_rows
            if rule.is_additive:
                kind.variable.assign_add(PerDevice(updates))
            else:
                kind.variable.assign(PerDevice(updates))
        self.roll_back()

    def roll_back(self) -> None:
        for kind in self._kinds:
            value = kind.committed()
            for copy in kind.copies:
                copy[:] = value

    def committed(self) -> list[Array]:
        return [kind.committed() for kind in self._kinds]

    def restore(self, committed: Sequence[Array]) -> None:
        for kind, value in zip(self._kinds, committed, strict=True):
            kind.copies[0][:] = value
        self.publish()

    def _may_have_changed(self, kind: _Kind, before: Array) -> bool:
        """Buffers that are constants as a rule then cost next to no traffic."""
        is_mask = kind.rule.dtype == bool
        if kind.rule.aggregation is not VariableAggregation.NONE and not is_mask:
            return True
        changed = any(differ(before, copy) for copy in kind.copies)
        if kind.rule.aggregation is VariableAggregation.NONE:
            return changed
        return bool(self._group.all_reduce(np.array([changed], np.int64))[0])

    def _kind(self, rule: BufferRule, values: Mapping[str, Array], group: Group) -> _Kind:
        flat = np.concatenate([value.reshape(-1) for value in values.values()])
        copies = [flat.copy() for _ in range(self._replicas)]
        variable = MirroredVariable(
            flat.astype(rule.update_dtype),
            aggregation=rule.aggregation,
            group=group,
            replicas=len(copies),
        )
        return _Kind(rule, list(values), variable, copies)
