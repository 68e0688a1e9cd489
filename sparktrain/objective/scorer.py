"""The objective on one replica: from a forward pass to totals, and to the loss's gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util import trees
from sparktrain.collective import Group
from sparktrain.data.columns import Batch
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.nn.in_batch import InBatchSoftmaxLoss
from sparktrain.nn.losses import Loss
from sparktrain.nn.module import Module
from sparktrain.objective.gathering import Chunks, Piece, WholeBatch
from sparktrain.objective.objective import (
    NetworkAndLosses,
    Objective,
    OutputSignature,
    SplitBatchError,
)
from sparktrain.objective.outputs import (
    class_axis,
    column_named,
    label_named,
    main_output,
    output_named,
    required_main_output,
    with_row_axis,
)
from sparktrain.objective.passes import ForwardPass, GroupedPass
from sparktrain.objective.runner import runner_for
from sparktrain.objective.terms import NOTHING, InBatchTerm, LossInputs, Term, TermLoss, Value
from sparktrain.objective.totals import MetricGroup, MetricTotals, Totals

_CHECK_ROWS = 64 * 1024


class Counts(NamedTuple):
    """What the other parts of a step need to know of one part, before any can go backward."""

    rows: int
    weight: float
    terms: Sequence[Any]  # for each, its count or, if it couples rows, a `Piece`
    counts_rows: bool


class Normalizers(NamedTuple):
    """What one part needs to know of the others."""

    part: int  # its place among them
    factors: Sequence[float]  # for each term, what makes its total a part of the loss's
    wholes: Sequence[WholeBatch | None]  # for each term that couples rows


class Scorer:
    """Runs a bound network, and gives its outputs to the losses and the metrics.

    Attributes:
        signature: None until `infer_signature` or `adopt`.
        checks_labels: Whether each batch's labels are checked, since not all have been.
        needs_counts: Whether a part of a step can go backward only once all have gone forward.
        peers: The ranks that validate together with this one.
    """

    def __init__(
        self, objective: Objective, root: Module, label_columns: Mapping[Any, str]
    ) -> None:
        self.objective, self._label_columns = objective, label_columns
        self.signature: OutputSignature | None = None
        self.checks_labels, self.needs_counts = True, False
        self.peers: Group | None = None
        joined = root if isinstance(root, NetworkAndLosses) else NetworkAndLosses(root, {})
        self._runner = runner_for(joined.network)
        self._terms = {x: self._term(y, joined.states.get(x)) for x, y in objective.losses.items()}
        self._preparations = [term.prepare for term in self._terms.values() if term.prepare]
        self._groups: dict[str, MetricGroup] = {}
        self._output_names = [name for name in {**self._terms, **objective.metrics} if name]
        self._device: Any = "cpu"

    def begin_step(self) -> None:
        for term in self._terms.values():
            term.begin_step()

    def forward(self, batch: Batch) -> ForwardPass:
        for prepare in self._preparations:
            self._device = prepare()
        forward = self._runner.forward(batch.inputs, self._device)
        self._device = forward.device
        if batch.group_sizes is not None:
            forward = GroupedPass(forward, batch.group_sizes)
        return self.with_row_axis(forward, batch)

    def with_row_axis(self, forward: ForwardPass, batch: Batch) -> ForwardPass:
        """Give a lone row's outputs their first axis. A held pass needs it anew after `adopt`."""
        if batch.size == 1:
            shapes = self.signature.shapes if self.signature else {}
            forward.outputs = with_row_axis(forward.returned, shapes)
        return forward

    def infer_signature(self, forward: ForwardPass, batch: Batch) -> OutputSignature:
        """Learn the signature from a pass, which can still go backward afterward."""
        leaves = dict(trees.named_leaves(forward.outputs))
        squashed = {x: self._runner.squashed_by(x.split("."), leaves[x]) for x in leaves}
        forms = []
        for name, term in self._terms.items():
            given = self._inputs(name, forward, batch, batch.size)
            forms.append(term.infer_form(given))
            if forms[-1].get("takes_probabilities"):
                output = _name_of(main_output(given.outputs), forward)
                squashed[output] = squashed.get(output) or "sigmoid"

        shapes = self._row_shapes(forward)
        axes = (
            class_axis(shape, labels.shape[1:])
            for name, shape in zip([*self._terms, *self.objective.metrics], shapes, strict=True)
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

    def adopt(self, signature: OutputSignature) -> None:
        self.signature = signature
        for term, form in zip(self._terms.values(), signature.forms, strict=True):
            term.adopt({**form, "class_axis": signature.class_axis})
        for name, metrics in self.objective.metrics.items():
            term = self._terms.get(name) or self._terms.get("") or Term()
            usual = signature.class_axis or term.form.get("usual_class_axis", -1)
            self._groups[name] = MetricGroup(metrics, term.ignored_label, usual)
        couples = any(term.couples_rows for term in self._terms.values())
        self.needs_counts = couples or self.objective.has_terms

    def zeros(self) -> Totals:
        return self.objective.zeros()

    def check(self, labels: Any, shapes: Sequence[Sequence[int] | None]) -> None:
        """Raise if the labels don't suit `shapes`, which are a signature's `judged_shapes`."""
        users: list[tuple[str, Term | MetricGroup]] = [*self._terms.items(), *self._groups.items()]
        for (name, user), shape in zip(users, shapes, strict=True):
            if shape is None or not isinstance(own := label_named(labels, name), np.ndarray):
                continue
            try:
                for start in range(0, len(own), _CHECK_ROWS):
                    user.check(own[start : start + _CHECK_ROWS], tuple(shape))
            except DataError as error:
                column = column_named(self._label_columns, name)
                raise DataError(f"In column {column!r}, {error}") from None

    def score(
        self,
        forward: ForwardPass,
        batch: Batch,
        scale: float,
        batch_rows: int,
        normalizers: Normalizers | None = None,
    ) -> Totals:
        """Return a part's totals, and add `scale` times its loss's gradient to `forward`."""
        if normalizers is None:
            self._check_batch(forward, batch)
            value = self._terms[""].value(self._inputs("", forward, batch, batch_rows))
            value.descend(scale)
            return self._totals([value.total, value.count], forward, batch)

        part, factors, wholes = normalizers
        values, loss = [], 0.0
        for (name, term), factor, whole in zip(self._terms.items(), factors, wholes, strict=True):
            given = self._inputs(name, forward, batch, batch_rows)
            values.append(value := whole.value(term, part, given) if whole else term.value(given))
            if factor:
                value.descend(scale * factor)
                loss += factor * value.total
        return self._totals(self._of_losses(values, loss, batch.weight), forward, batch)

    def count(self, forward: ForwardPass, batch: Batch, batch_rows: int) -> Counts:
        self._check_batch(forward, batch)
        found: list[Any] = []
        counts_rows = True
        for name, term in self._terms.items():
            given = self._inputs(name, forward, batch, batch_rows)
            if term.couples_rows:
                self._refuse_lone_numbers(forward, batch, batch_rows)
                found.append(Piece.of(term, given))
                counts_rows = False
            else:
                value = term.value(given)
                found.append(float(value.count))
                counts_rows &= value.counts_rows
        return Counts(batch.size, batch.weight, found, counts_rows)

    def normalizers(self, parts: Sequence[Counts], batch_rows: int) -> list[Normalizers]:
        """Work them out for each part that this worker knows of. In the ring it knows all."""
        rows, weights, terms, counts_rows = zip(*parts, strict=True)
        if sum(rows) < batch_rows and not all(counts_rows):
            raise SplitBatchError
        factors, wholes = [], []
        by_term = zip(self._terms.values(), self.objective.weights, *terms, strict=True)
        for term, loss_weight, *found in by_term:
            whole = None
            if term.couples_rows:
                whole = WholeBatch(term, [Piece(*x) for x in found], batch_rows, self._device)
            count = whole.count if whole else sum(found)
            factor = loss_weight * sum(weights) / count if count else 0.0
            factors.append(factor if self.objective.has_terms else 1.0)
            wholes.append(whole)
        return [Normalizers(part, factors, wholes) for part in range(len(parts))]

    def validate(self, batches: Iterable[Batch], after_each: Callable[[], None]) -> Totals:
        """Sum the totals of rows that are not trained on. Only metrics get float64 labels."""
        totals = self.zeros()
        chunks = {name: Chunks(term) for name, term in self._terms.items()}
        for wide in batches:
            batch = wide._replace(labels=self._in_own_dtype(wide.labels))
            forward = self.forward(batch)
            if self.signature is None:
                self.infer_signature(forward, batch)
            self._check_batch(forward, batch)
            values = []
            for name, term in self._terms.items():
                given = self._inputs(name, forward, batch, 0)
                values.append(chunks[name].add(given) if term.couples_rows else term.value(given))
            totals += self._totals(self._of_losses(values), forward, wide)
            after_each()
        rest = [
            chunks[name].rest(self._device, self.peers) if term.couples_rows else NOTHING
            for name, term in self._terms.items()
        ]
        return totals + Totals(np.array(self._of_losses(rest), np.float64))

    def _term(self, loss: Loss, state: Module | None) -> Term:
        if isinstance(loss, TermLoss):
            return loss.make_term(self._runner.network, state)
        return (
            InBatchTerm(loss) if isinstance(loss, InBatchSoftmaxLoss) else self._runner.term(loss)
        )

    def _in_own_dtype(self, labels: Any) -> Any:
        if isinstance(labels, dict):
            return {name: self._in_own_dtype(one) for name, one in labels.items()}
        is_wide = isinstance(labels, np.ndarray) and labels.dtype == np.float64
        return (
            labels.astype(self._runner.network.replica_context.dtype, copy=False)
            if is_wide
            else labels
        )

    def _inputs(self, name: str, forward: ForwardPass, batch: Batch, batch_rows: int) -> LossInputs:
        outputs, labels = forward.outputs, batch.labels
        if name:
            labels = label_named(labels, name)
            if not self._terms[name].reads_all_outputs:
                outputs = output_named(outputs, name, self._output_names)
        rows, is_collated = batch.size, batch.collated_rows is not None
        return LossInputs(
            forward, outputs, labels, batch.weights, rows, batch_rows, batch.inputs, is_collated
        )

    def _main_output(self, name: str, forward: ForwardPass) -> Any:
        reads_all = name not in self.objective.metrics and self._terms[name].reads_all_outputs
        return main_output(
            output_named(forward.outputs, "" if reads_all else name, self._output_names)
        )

    def _row_shapes(self, forward: ForwardPass) -> list[list[int] | None]:
        mains = (self._main_output(x, forward) for x in (*self._terms, *self.objective.metrics))
        return [None if main is None else list(main.shape[1:]) for main in mains]

    def _check_batch(self, forward: ForwardPass, batch: Batch) -> None:
        if not self.checks_labels:
            return
        self.check(batch.labels, self._row_shapes(forward))
        by_row = [name for name, term in self._terms.items() if term.has_label_for_each_row]
        for name in (*by_row, *self._groups):
            outputs, labels = self._main_output(name, forward), label_named(batch.labels, name)
            has_both = outputs is not None and isinstance(labels, np.ndarray)
            if has_both and outputs.shape[:1] != labels.shape[:1]:
                raise DataError(
                    f"The outputs have shape {tuple(outputs.shape)} and the labels {labels.shape}. "
                    "The network, and any collate, must keep the rows on the first axis."
                )

    def _of_losses(self, terms: Sequence[Value], loss: float = 0, weight: float = 0) -> list[float]:
        """The totals that come before the metrics'."""
        pairs = [number for value in terms for number in (value.total, value.count)]
        return [loss, weight, *pairs] if self.objective.has_terms else pairs

    def _totals(self, of_losses: list[float], forward: ForwardPass, batch: Batch) -> Totals:
        squashed = self.signature.probabilities if self.signature else {}
        measured: list[MetricTotals] = []
        for name, group in self._groups.items():
            leaf = output_named(forward.outputs, name, self._output_names)
            leaf = required_main_output(leaf, group.metrics[0])
            how = squashed.get(_name_of(leaf, forward)) if squashed else None
            labels = label_named(batch.labels, name)
            measured += group.totals(forward.array(leaf), labels, batch.weights, how)
        return Totals(np.array(of_losses, np.float64), measured)

    def _refuse_lone_numbers(self, forward: ForwardPass, batch: Batch, batch_rows: int) -> None:
        """If every part is one row, a number of the whole batch looks like one of that row."""
        if not (batch.size == 1 < batch_rows and self.signature):
            return
        for name, leaf in trees.named_leaves(forward.returned):
            taken_for_a_row = not leaf.ndim and list(self.signature.shapes.get(name, ())) == [1]
            if taken_for_a_row and forward.may_be_of_the_batch(leaf):
                raise ConfigurationError(
                    f"On a single row, {name or 'the output'!r} is one number, which may be that "
                    "row's or the whole batch's. Use a micro_batch_size of 2 or more."
                )


def _name_of(leaf: Any, forward: ForwardPass) -> str:
    return next((name for name, one in trees.named_leaves(forward.outputs) if one is leaf), "")
