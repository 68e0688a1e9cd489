"""The objective on one replica: from a forward pass to totals, and to the loss's gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util import trees
from sparktrain.collective import Group
from sparktrain.data.columns import Batch
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.nn.module import Module
from sparktrain.objective import gathering
from sparktrain.objective.measuring import MetricGroup
from sparktrain.objective.objective import (
    NetworkAndLosses,
    Objective,
    OutputSignature,
    SplitBatchError,
)
from sparktrain.objective.outputs import (
    IGNORED,
    class_axis,
    label_named,
    main_output,
    output_named,
    required_main_output,
    with_row_axis,
)
from sparktrain.objective.passes import ForwardPass, forward_pass
from sparktrain.objective.terms import NOTHING, LossInputs, Part, Term, array_term
from sparktrain.objective.totals import MetricTotals, Totals
from sparktrain.pytorch.losses.reductions import was_squeezed
from sparktrain.pytorch.losses.terms import torch_term

_CHECK_ROWS = 64 * 1024


class Counts(NamedTuple):
    """What the other parts of a step need to know of one part, before any can go backward."""

    rows: int
    weight: float
    terms: Sequence[Any]  # for each, its count or, if it couples rows, a `gathering.Piece`
    counts_rows: bool


class Normalizers(NamedTuple):
    """What one part needs to know of the others."""

    factors: Sequence[float]  # for each term, what makes its total a part of the loss's
    shares: Sequence[gathering.Share | None]


class Scorer:
    """Runs a bound network, and judges its outputs.

    Attributes:
        signature: None until `infer_signature` or `adopt`.
        checks_labels: Whether each batch's labels are checked, since not all have been.
        needs_counts: Whether a part of a step can go backward only once all have gone forward.
        peers: The ranks that validate together with this one.
    """

    def __init__(
        self, objective: Objective, root: Module, label_columns: Mapping[Any, str]
    ) -> None:
        self.objective, self._root, self._label_columns = objective, root, label_columns
        self.signature: OutputSignature | None = None
        self.checks_labels, self.needs_counts = True, False
        self.peers: Group | None = None
        joined = root if isinstance(root, NetworkAndLosses) else NetworkAndLosses(root, {})
        self._network = joined.network
        self._terms: dict[Any, Term] = {
            name: torch_term(loss, joined.network, joined.states.get(name)) or array_term(loss)
            for name, loss in objective.losses.items()
        }
        named = [name for name in self._terms | objective.metrics if name is not None]
        self._output_names = named
        self._groups: dict[Any, MetricGroup] = {}
        self._device: Any = "cpu"

    def begin_step(self) -> None:
        for term in self._terms.values():
            term.begin_step()

    def forward(self, batch: Batch) -> ForwardPass:
        forward = forward_pass(self._root, batch.inputs)
        self._device = forward.device
        return self.with_row_axis(forward, batch)

    def with_row_axis(self, forward: ForwardPass, batch: Batch) -> ForwardPass:
        """Again for a pass that was held, since the signature may have come from a larger batch."""
        if batch.size == 1:
            shapes = self.signature.shapes if self.signature else {}
            forward.outputs = with_row_axis(forward.returned, shapes)
        return forward

    def infer_signature(self, forward: ForwardPass, batch: Batch) -> OutputSignature:
        """Learn the signature from a pass, which can still go backward afterward."""
        leaves = dict(trees.named_leaves(forward.outputs))
        squashed = {name: forward.squashed_by(name, leaf) for name, leaf in leaves.items()}
        forms = []
        for name, term in self._terms.items():
            judged = self._judged(name, forward, batch, batch.size)
            forms.append(term.infer_signature(judged))
            if forms[-1].get("takes_probabilities"):
                output = _name_of(main_output(judged.outputs), forward)
                squashed[output] = squashed.get(output) or "sigmoid"

        names = [*self._terms, *self.objective.metrics]
        shapes = self._judged_shapes(forward)
        axes = (
            class_axis(shape, labels.shape[1:])
            for name, shape in zip(names, shapes, strict=True)
            if shape and isinstance(labels := label_named(batch.labels, name), np.ndarray)
        )
        signature = OutputSignature(
            shapes={name: list(leaf.shape) for name, leaf in leaves.items()},
            probabilities={name: how for name, how in squashed.items() if how},
            class_axis=next(filter(None, axes), None),
            forms=forms,
            judged_shapes=shapes,
        )
        self.adopt(signature)
        self._check_batch(forward, batch)
        return signature

    def adopt(self, signature: OutputSignature) -> OutputSignature:
        self.signature = signature
        for term, form in zip(self._terms.values(), signature.forms, strict=True):
            term.form = {**form, "class_axis": signature.class_axis}
        for name, metrics in self.objective.metrics.items():
            term = self._terms.get(name) or self._terms.get(None) or Term()
            usual = signature.class_axis or term.form.get("usual_class_axis", -1)
            self._groups[name] = MetricGroup(metrics, term.form.get("ignored", IGNORED), usual)
        couples = any(term.couples_rows for term in self._terms.values())
        self.needs_counts = couples or self.objective.has_terms
        return signature

    def zeros(self) -> Totals:
        return self.objective.zeros()

    def check(self, labels: Any, shapes: Sequence[Sequence[int] | None]) -> None:
        """`shapes` are as `OutputSignature.judged_shapes` has them."""
        judges: list[tuple[Any, Term | MetricGroup]] = [*self._terms.items(), *self._groups.items()]
        for (name, judge), shape in zip(judges, shapes, strict=True):
            own = label_named(labels, name)
            if shape is None or not isinstance(own, np.ndarray):
                continue
            try:
                for start in range(0, len(own), _CHECK_ROWS):
                    judge.check(own[start : start + _CHECK_ROWS], tuple(shape))
            except DataError as error:
                column = self._label_columns.get(name) or self._label_columns.get(None)
                raise DataError(f"In column {column!r}, {error}") from None

    def score(
        self,
        forward: ForwardPass,
        batch: Batch,
        scale: float,
        batch_rows: int,
        normalizers: Normalizers | None = None,
    ) -> Totals:
        """A part's totals. `scale` times the gradient of its loss is added to `forward`."""
        if normalizers is None:
            self._check_batch(forward, batch)
            part = self._terms[None].part(self._judged(None, forward, batch, batch_rows))
            part.descend(scale)
            return self._totals([part.total, part.count], forward, batch)

        parts = []
        for (name, term), share in zip(self._terms.items(), normalizers.shares, strict=True):
            judged = self._judged(name, forward, batch, batch_rows)
            parts.append(share.part(term, judged) if share else term.part(judged))
        loss = 0.0
        for part, factor in zip(parts, normalizers.factors, strict=True):
            if factor:
                part.descend(scale * factor)
                loss += factor * part.total
        return self._totals(self._leading(parts, loss, batch.weight), forward, batch)

    def count(self, forward: ForwardPass, batch: Batch, batch_rows: int) -> Counts:
        self._check_batch(forward, batch)
        found: list[Any] = []
        counts_rows = True
        for name, term in self._terms.items():
            judged = self._judged(name, forward, batch, batch_rows)
            if term.couples_rows:
                self._refuse_lone_numbers(forward, batch, batch_rows)
                found.append(gathering.Piece.of(term, judged))
            else:
                part = term.part(judged)
                found.append(float(part.count))
                counts_rows &= part.counts_rows
        return Counts(batch.size, batch.weight, found, counts_rows)

    def normalizers(self, counts: Sequence[Counts], batch_rows: int) -> list[Normalizers]:
        """For each of the parts that this worker knows of, which in the ring is all."""
        couples = any(term.couples_rows for term in self._terms.values())
        needs_all = couples or not all(one.counts_rows for one in counts)
        if needs_all and sum(one.rows for one in counts) < batch_rows:
            raise SplitBatchError
        weight = sum(one.weight for one in counts)
        factors: list[float] = []
        shares: list[Sequence[gathering.Share | None]] = []
        for at, term in enumerate(self._terms.values()):
            found = [one.terms[at] for one in counts]
            if term.couples_rows:
                pieces = [gathering.Piece(*piece) for piece in found]
                shares.append(own := gathering.shares(term, pieces, batch_rows, self._device))
                found = [share.count for share in own]
            else:
                shares.append([None] * len(counts))
            if not self.objective.has_terms:
                factors.append(1.0)
            else:
                count = sum(found)
                factors.append(self.objective.weights[at] * weight / count if count else 0.0)
        return [Normalizers(factors, own) for own in zip(*shares, strict=True)]

    def validate(self, batches: Iterable[Batch], after_each: Callable[[], None]) -> Totals:
        """The totals of rows that are not trained on. Only the metrics get wider labels."""
        totals = self.zeros()
        chunks = {name: gathering.Chunks(term) for name, term in self._terms.items()}
        for given in batches:
            batch = given._replace(labels=self._in_own_dtype(given.labels))
            forward = self.forward(batch)
            if self.signature is None:
                self.infer_signature(forward, batch)
            self._check_batch(forward, batch)
            parts = []
            for name, term in self._terms.items():
                judged = self._judged(name, forward, batch, 0)
                parts.append(chunks[name].add(judged) if term.couples_rows else term.part(judged))
            totals += self._totals(self._leading(parts), forward, given)
            after_each()
        rest = [
            chunks[name].rest(self._device, self.peers) if term.couples_rows else NOTHING
            for name, term in self._terms.items()
        ]
        return totals + Totals(np.array(self._leading(rest), np.float64))

    def report(self, batches: Iterable[Batch], after_each: Callable[[], None]) -> Any:
        """What `validate` gives, as JSON."""
        return self.validate(batches, after_each).to_array().tolist()

    def _in_own_dtype(self, labels: Any) -> Any:
        if isinstance(labels, dict):
            return {name: self._in_own_dtype(one) for name, one in labels.items()}
        is_wide = isinstance(labels, np.ndarray) and labels.dtype == np.float64
        return labels.astype(self._network._context.dtype, copy=False) if is_wide else labels

    def _judged(self, name: Any, forward: ForwardPass, batch: Batch, batch_rows: int) -> LossInputs:
        outputs, labels = forward.outputs, batch.labels
        if name is not None:
            labels = label_named(labels, name)
            if not self._terms.get(name, Term()).reads_all_outputs:
                outputs = output_named(outputs, name, self._output_names)
        rows, is_collated = batch.size, batch.collated_rows is not None
        return LossInputs(
            forward, outputs, labels, batch.weights, rows, batch_rows, batch.inputs, is_collated
        )

    def _judged_shapes(self, forward: ForwardPass) -> list[list[int] | None]:
        shapes = []
        for name in (*self._terms, *self.objective.metrics):
            outputs = forward.outputs
            if name in self.objective.metrics or not self._terms[name].reads_all_outputs:
                outputs = output_named(outputs, name, self._output_names)
            main = main_output(outputs)
            shapes.append(None if main is None else list(main.shape[1:]))
        return shapes

    def _check_batch(self, forward: ForwardPass, batch: Batch) -> None:
        if not self.checks_labels:
            return
        self.check(batch.labels, self._judged_shapes(forward))
        by_row = [name for name, term in self._terms.items() if term.has_label_for_each_row]
        for name in (*by_row, *self._groups):
            outputs = main_output(output_named(forward.outputs, name, self._output_names))
            labels = label_named(batch.labels, name)
            if (
                outputs is not None
                and isinstance(labels, np.ndarray)
                and outputs.shape[:1] != labels.shape[:1]
            ):
                raise DataError(
                    f"The outputs have shape {tuple(outputs.shape)} and the labels {labels.shape}. "
                    "The network, and any collate, must keep the rows on the first axis."
                )

    def _leading(self, parts: Sequence[Part], loss: float = 0, weight: float = 0) -> list[float]:
        """The totals that come before the metrics'."""
        pairs = [number for part in parts for number in (part.total, part.count)]
        return [loss, weight, *pairs] if self.objective.has_terms else pairs

    def _totals(self, leading: list[float], forward: ForwardPass, batch: Batch) -> Totals:
        metrics = self._measure(forward, batch) if self._groups else ()
        return Totals(np.array(leading, np.float64), metrics)

    def _measure(self, forward: ForwardPass, batch: Batch) -> list[MetricTotals]:
        squashed = self.signature.probabilities if self.signature else {}
        parts = []
        for name, group in self._groups.items():
            leaf = output_named(forward.outputs, name, self._output_names)
            leaf = required_main_output(leaf, group.metrics[0])
            how = squashed.get(_name_of(leaf, forward)) if squashed else None
            labels = label_named(batch.labels, name)
            parts += group.totals(forward.array(leaf), labels, batch.weights, how)
        return parts

    def _refuse_lone_numbers(self, forward: ForwardPass, batch: Batch, batch_rows: int) -> None:
        """If every part is one row, a number of the whole batch looks like one of that row."""
        if not (batch.size == 1 < batch_rows and self.signature):
            return
        for name, leaf in trees.named_leaves(forward.returned):
            taken_for_a_row = not leaf.ndim and list(self.signature.shapes.get(name, ())) == [1]
            if taken_for_a_row and getattr(leaf, "requires_grad", False) and not was_squeezed(leaf):
                raise ConfigurationError(
                    f"On a single row, {name or 'the output'!r} is one number, which may be that "
                    "row's or the whole batch's. Use a micro_batch_size of 2 or more."
                )


def _name_of(leaf: Any, forward: ForwardPass) -> str:
    return next((name for name, one in trees.named_leaves(forward.outputs) if one is leaf), "")
