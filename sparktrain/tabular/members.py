"""Several networks that train side by side, each without one fold of the rows.

Every row then trains most members and validates the one that never saw it, so a small table gives
up no rows to early stopping. The model is the mean of the members' outputs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sparktrain import nn
from sparktrain._util.arrays import Array
from sparktrain.data.columns import Encoding, FieldName, Inputs, Table
from sparktrain.metrics.metric import Metric
from sparktrain.nn.containers import Container
from sparktrain.nn.recorder import Backward, Recorder, unchanged
from sparktrain.tabular.columns.labels import Label, RelevanceLabel, apply_thresholds
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.stacks import outputs_of_each_member

FOLD = "sparktrain fold"  # the column: the number of the member that leaves the row out, if any
SCORE = "score"  # the name of the members' part of a network that has an offset
BLEND_GAIN = 5.0  # Adam's steps are all about as long, and the views' shares need longer ones


class Mixture(Container):
    """Members that each have a network for every one of the `views`, and blend their outputs.

    A view is a stack of all members' networks. In training, each of those is judged by itself, so
    all outputs are given side by side. Otherwise the result is the mean of the members' blends.

    A row with the "fold" of a member doesn't train that one's networks, and is validated by that
    one alone. In training, its blend stands in for those networks. So the views' shares are learned
    from answers to unseen rows, as in stacking (Wolpert 1992). With no such rows they stay equal.
    """

    shares_input = True

    def __init__(self, views: Mapping[str, nn.Module], members: int) -> None:
        super().__init__(views)
        self.members, self.blend = members, nn.Parameter(len(views))

    def direct_members(self) -> Iterator[tuple[str, Any]]:
        return iter([*self.named_layers.items(), ("blend", self.blend)])

    def shares(self) -> Array:
        odds = np.exp(BLEND_GAIN * (self.blend.value - self.blend.value.max()))
        return np.asarray(odds / odds.sum())

    def record_passes(self, recorder: Recorder, x: dict[str, Any]) -> tuple[Array, Backward]:
        dtype, folds = self.replica_context.dtype, x.get("fold")
        inputs = {name: one for name, one in x.items() if name != "fold"}
        if folds is not None and not (self.training or recorder.plans):
            rows_of = [np.flatnonzero(folds == at) for at in range(self.members)]
            if sum(map(len, rows_of)) == len(folds) > 0:
                return self._validate(inputs, rows_of), unchanged
        passes = [recorder.layer(view, inputs) for view in self.named_layers.values()]
        rows, width = passes[0][0].shape
        y = recorder.array((rows, len(passes) * width), dtype)
        recorder.call(np.concatenate, [outputs for outputs, _ in passes], 1, y)
        apart = y.reshape(rows, len(passes), self.members, width // self.members)
        if not self.training:
            blended = recorder.array((rows, apart.shape[3]), dtype)
            recorder.call(self._predict, apart, folds, blended)
            return blended, unchanged  # which only training calls
        recorder.call(self._stand_in, apart, folds)

        def backward(grad: Array) -> None:
            grad = recorder.overwritable(grad, dtype)
            recorder.call(self._take_blends_gradient, grad.reshape(apart.shape))
            for at, (_, through) in enumerate(passes):
                through(grad[:, at * width : (at + 1) * width])

        return y, backward

    def _validate(self, inputs: Any, rows_of: Sequence[Array]) -> Array:
        """A shorter way to what `_predict` gives, for rows that each have a fold."""
        stacks: Any = self.named_layers.values()
        views = [np.concatenate(outputs_of_each_member(x, inputs, rows_of)) for x in stacks]
        blended = np.tensordot(self.shares(), views, 1)
        return blended[np.argsort(np.concatenate(rows_of))]

    def _left_out(self, folds: Array | None) -> tuple[Array, slice, Array]:
        """The index of the outputs that each view gives for rows that it doesn't train on."""
        folds = np.zeros(0, np.int64) if folds is None else folds
        (rows,) = ((folds >= 0) & (folds < self.members)).nonzero()
        return rows, slice(None), folds[rows]

    def _predict(self, outputs: Array, folds: Array | None, blended: Array) -> None:
        shares = self.shares()
        np.einsum("k,ikmj->ij", shares / self.members, outputs, out=blended)
        if folds is not None:
            index = self._left_out(folds)
            blended[index[0]] = shares @ outputs[index]

    def _stand_in(self, outputs: Array, folds: Array | None) -> None:
        self._index, shares = self._left_out(folds), self.shares()
        own = outputs[self._index]
        outputs[self._index] = blended = (shares @ own)[:, None]
        self._slopes = (own - blended) * (BLEND_GAIN * shares[:, None])

    def _take_blends_gradient(self, grad: Array) -> None:
        np.einsum("ij,ikj->k", grad[self._index][:, 0], self._slopes, out=self.blend.grad)
        grad[self._index] = 0

    def mark_as_first(self) -> None:
        super().mark_as_first()
        for view in self.named_layers.values():
            view.mark_as_first()

    def takes_sparse(self, name: str | None) -> bool:
        return True


class Members(nn.Module):
    """The members of a model of format 2, each a plain network. It uses folds as `Mixture` does."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        self.members = nn.Branches({str(at): member for at, member in enumerate(members)})
        self._count = len(members)

    def forward(self, x: dict[str, Any]) -> Array:
        inputs = {name: one for name, one in x.items() if name != "fold"}
        side_by_side = self.members.forward(inputs)
        outputs = side_by_side.reshape(len(side_by_side), self._count, -1)
        if "fold" not in x:
            return outputs.mean(axis=1)
        is_left_out = (x["fold"][:, None] == np.arange(self._count))[:, :, None]
        if not self.training:
            return _mean_of(outputs, is_left_out | ~is_left_out.any(axis=1, keepdims=True))
        self._trains = ~is_left_out
        # The others stand in for it, so that the training scores are those of trained members.
        others = _mean_of(outputs, self._trains)[:, None]
        return np.where(is_left_out, others, outputs).reshape(side_by_side.shape)

    def backward(self, grad: Array) -> None:
        by_member = grad.reshape(len(grad), self._count, -1) * self._trains
        self.members.backward(by_member.reshape(grad.shape))

    def mark_as_first(self) -> None:
        self.members.mark_as_first()

    def plan_steps(self) -> None:
        self.members.plan_steps()

    def takes_sparse(self, name: str | None) -> bool:
        return True


class EachMember(nn.Loss):
    """The mean of the members' losses. Each gets its own whole gradient, as if it were alone.

    A member has so many `outputs` or, if that is None, one for each of a row's labels.
    """

    def __init__(self, loss: nn.Loss, outputs: int | None) -> None:
        self.loss, self.outputs = loss, outputs

    def __call__(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        width = self.outputs or labels.shape[1]
        members = outputs.shape[1] // width
        losses, gradient = self.loss(outputs.reshape(-1, width), labels.repeat(members, axis=0))
        return losses.reshape(-1, members).mean(axis=1), gradient.reshape(outputs.shape)

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        self.loss.check(labels, (self.outputs or labels.shape[1],))

    def denominator_weights(self, labels: Array) -> Array | None:
        return self.loss.denominator_weights(labels)


class AsPredicted(Metric):
    """A metric of the members' mean and, with `thresholds`, of the classes that those pick."""

    def __init__(
        self, metric: Metric, outputs: int | None, thresholds: list[float] | None = None
    ) -> None:
        self.metric, self.outputs, self.thresholds = metric, outputs, thresholds

    @cached_property
    def name(self) -> str:
        return self.metric.name

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        members = outputs.shape[1] // (self.outputs or labels.shape[1])
        summed = np.einsum("ijk->ik", outputs.reshape(len(outputs), members, -1))
        mean = apply_thresholds(summed / members, self.thresholds)
        return self.metric.totals(mean, labels, weights)

    def result(self, totals: Array) -> float:
        return self.metric.result(totals)


class WithFolds(Encoding):
    """A table's encoding in a fit of `Members`, where the rows also have the column `FOLD`."""

    def __init__(self, table: TableEncoding) -> None:
        super().__init__([*table.columns, FOLD])
        self._table = table

    def for_scoring(self) -> Encoding:
        return self._table

    def inputs(self, table: Table, dtype: np.dtype, unknown: Any = None) -> Inputs:
        inputs = self._table.inputs(table, dtype, unknown)
        return inputs | {"fold": table[FOLD].to_numpy().astype(np.int64)}

    def own_dtypes(self, table: Table, label: Any) -> dict[FieldName, np.dtype]:
        return {}

    def labels(self, column: Any, name: str, dtype: np.dtype) -> Array:
        return self._table.labels(column, name, dtype)


def loss_for(label: Label, networks: int, class_weight: Any = None) -> nn.Loss:
    loss = label.loss(class_weight)
    return label.with_offset(loss if networks == 1 else EachMember(loss, _judged_outputs(label)))


def metrics_for(label: Label, most_auc_classes: int) -> list[Metric]:
    """Beside an offset, the label takes the members' mean itself."""
    own = label.metrics(most_auc_classes)
    return own if label.has_offset else as_predicted(own, label)


def as_predicted(metrics: Sequence[Metric], label: Label) -> list[Metric]:
    """The same metrics, for any number of members and for the label's present thresholds."""
    plain = (one.metric if isinstance(one, AsPredicted) else one for one in metrics)
    thresholds = dict.fromkeys(("accuracy", "f1"), label.thresholds)
    return [AsPredicted(one, _judged_outputs(label), thresholds.get(one.name)) for one in plain]


def beside_offset(network: nn.Module, label: Label) -> nn.Module:
    """Pass a label's offset on as one more output, so that its baseline can be scored too."""
    if not label.has_offset:
        return network
    return nn.Branches({SCORE: network, "offset": nn.Identity()})


def without_offset(network: nn.Module) -> nn.Module:
    """The inverse of `beside_offset`."""
    layers = network.named_layers if isinstance(network, nn.Branches) else {}
    return layers.get(SCORE, network)


def member_count(network: nn.Module) -> int:
    network = without_offset(network)
    return network.members if isinstance(network, Mixture) else len(parts_of(network))


def network_count(network: nn.Module) -> int:
    """How many networks' outputs it gives side by side in training."""
    network = without_offset(network)
    return len(parts_of(network)) * (network.members if isinstance(network, Mixture) else 1)


def parts_of(network: nn.Module) -> dict[str, nn.Module]:
    """What `networks.network` has made of it, by the prefix of its weights' names."""
    if isinstance(network, Mixture):
        return {f"{name}.": view for name, view in network.named_layers.items()}
    if isinstance(network, Members):
        return {f"members.{at}.": one for at, one in network.members.named_layers.items()}
    return {"": network}


def with_parts(network: nn.Module, parts: Sequence[nn.Module]) -> nn.Module:
    """A network like this one, of other parts."""
    if isinstance(network, Mixture):
        return Mixture(dict(zip(network.named_layers, parts, strict=True)), network.members)
    return Members(parts) if isinstance(network, Members) else parts[0]


def _judged_outputs(label: Label) -> int | None:
    """A ranker is judged by group, and groups differ in size."""
    return None if isinstance(label, RelevanceLabel) else label.output_count


def _mean_of(outputs: Array, chosen: Array) -> Array:
    return (outputs * chosen).sum(axis=1) / chosen.sum(axis=1, dtype=outputs.dtype)
