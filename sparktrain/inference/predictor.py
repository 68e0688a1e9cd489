"""A fitted network, ready to score rows: on the driver, on an executor, or with no Spark at all."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array, even_spans
from sparktrain._util.forks import delaying_forks, renew_in_children
from sparktrain.data.collate import Collator
from sparktrain.data.columns import Batch, Inputs, row_count
from sparktrain.data.ragged import Groups, groups_at_once
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.inference.stored_rows import within_memory
from sparktrain.nn.binding import bind
from sparktrain.nn.module import Context, Module
from sparktrain.nn.plans import can_plan
from sparktrain.objective.objective import Objective, OutputSignature
from sparktrain.objective.outputs import with_row_axis
from sparktrain.objective.runner import runner_for
from sparktrain.objective.scorer import Scorer
from sparktrain.objective.totals import Totals
from sparktrain.pytorch.module import TorchModule, gpu_for, torch_modules
from sparktrain.runtime.spark.shared_files import for_pickle
from sparktrain.state.weights import writable_copies
from sparktrain.worker.edits import ParameterEdits
from sparktrain.worker.resources import GpuOffer

_ROWS = 512


class Predictor:
    """Binds the network on first use, and is pickled unbound. It never changes the weights.

    Args:
        collator: Makes the network's inputs of the rows that it is given.
        method: What to call in place of the network: a method of it, or a submodule.

    Attributes:
        serves: Set it before the first call, if all calls will be of one row.
    """

    serves = False

    def __init__(
        self,
        network: Module,
        weights: Mapping[str, Array],
        dtype: np.dtype,
        collator: Collator | None = None,
        signature: OutputSignature | None = None,
        method: str | None = None,
    ) -> None:
        self.network, self.weights, self.dtype = network, weights, dtype
        self.collator, self.signature, self.method = collator, signature, method
        self._bound: _Bound | None = None
        self._lock = threading.Lock()  # layers keep their activations on themselves
        renew_in_children(self)
        if method is not None:
            _check_method(network, method)

    def __reduce__(self) -> tuple[Any, ...]:
        given = self.network, for_pickle(self.weights), self.dtype
        return Predictor, (*given, self.collator, self.signature, self.method)

    def __call__(self, inputs: Inputs, *, threads: int = 0, gpu: GpuOffer = None) -> Any:
        """Return the outputs as an array, or as a tree of arrays if there are several."""
        if not row_count(inputs):
            raise DataError("There are no rows to predict.")
        with delaying_forks(), self._lock:
            device = gpu_for(self.network, gpu) if gpu is not None else None
            if self._bound is None or self._bound.gpu != device:
                context = Context(self.dtype, threads=threads, gpu=device)
                context.serves = self.serves
                self._bound = _Bound(self.network, self.weights, context)
            bound, batches = self._bound, self._batches(Batch(inputs, None), self.collator)
            parts = [self._outputs(bound, batch) for batch in batches]
        if len(parts) == 1:
            return parts[0]
        by_leaf = zip(*map(trees.leaves, parts), strict=True)
        return _by_rows(trees.with_leaves(parts[0], list(map(_concatenate, by_leaf))))

    def after_fork(self) -> None:
        """The call of another thread will never end here, and may have edited the bound weights."""
        if self._lock.locked():
            self._lock, self._bound = threading.Lock(), None

    @property
    def output_names(self) -> list[str] | None:
        """The names of the outputs that a call returns, or None if it returns a bare array."""
        shapes = self.signature.shapes if self.signature and self.method is None else {}
        names = [name for name, shape in shapes.items() if shape]
        return None if names in ([], [""]) or self.gives_logits(names) else names

    def totals(
        self,
        objective: Objective,
        rows: Iterable[Batch],
        on_batch: Callable[[], None] = lambda: None,
        *,
        threads: int,
        gpu: GpuOffer,
    ) -> Totals:
        root = objective.attach_to(self.network)
        context = Context(self.dtype, threads=threads, gpu=gpu_for(root, gpu))
        bound = _Bound(root, self.weights, context)
        columns = self.collator.columns.label_columns if self.collator else {}
        scorer = Scorer(objective, bound.module, columns)
        if self.signature:
            scorer.adopt(self.signature)
        collate = self.collator.labelled if self.collator else None
        batches = (batch for some in rows for batch in self._batches(some, collate))

        def after_batch() -> None:
            bound.roll_back()
            on_batch()

        return scorer.validate(batches, after_batch)

    def _batches(self, rows: Batch, collate: Callable[..., Batch] | None) -> Iterator[Batch]:
        """Rows as the network takes them, some at a time."""
        size = (self.collator.rows_at_once if self.collator else None) or _ROWS
        if isinstance(rows.labels, Groups):
            size = min(size, groups_at_once(rows.labels.sizes.max()))
        for start, stop in even_spans(0, rows.size, size):
            part = rows.rows(slice(start, stop))
            yield collate(part, (0, start)) if collate else part

    def gives_logits(self, names: Iterable[str]) -> bool:
        """Whether a call returns only "logits", as it does if the fit had a single loss."""
        return "logits" in names and not (self.signature and len(self.signature.forms) > 1)

    def _outputs(self, bound: _Bound, batch: Batch) -> Any:
        try:
            runner, method = bound.runner, self.method
            forward = runner.call(method, batch.inputs) if method else runner.forward(batch.inputs)
            outputs = forward.outputs
            if batch.size == 1:
                known = self.signature.shapes if self.signature and self.method is None else {}
                outputs = with_row_axis(outputs, known)
            named = dict(trees.named_leaves(outputs))
            if self.gives_logits(named) or (not named and hasattr(outputs, "logits")):
                outputs = named["logits"] if named else outputs.logits
            arrays = _by_rows(trees.mapped(lambda x: np.array(forward.array(x)), outputs))
        finally:
            bound.roll_back()
        if arrays is None or any(len(leaf) != batch.size for leaf in trees.leaves(arrays)):
            shapes = [tuple(leaf.shape) for leaf in trees.leaves(outputs)]
            raise DataError(
                f"A prediction needs outputs for each row, but for {batch.size} rows the network "
                f"gave the shapes {shapes}. Name another of its methods or submodules in method=."
            )
        return arrays


class _Bound:
    """A network that runs. One that may write into its weights gets copies of its own."""

    def __init__(self, network: Module, weights: Mapping[str, Array], context: Context) -> None:
        self._weights = weights = within_memory(network, weights)
        self.gpu = context.gpu
        self._buffers: list[str] = []
        if torch_modules(network):
            weights = writable_copies(weights)
            self._buffers = list(network.named_buffers())
        self._values = weights
        context.edits = self._edits = ParameterEdits(weights)
        self.module = bind(network, context, weights)
        self.runner = runner_for(self.module)

    def roll_back(self) -> None:
        for name in (*self._edits.names, *self._buffers):
            self._values[name][...] = self._weights[name]
        self._edits.accept()


def inputs_of(network: Module, method: str, names: Sequence[str]) -> Sequence[str] | None:
    """Find the inputs that a part of the network reads, or None if that can't be told."""
    _check_method(network, method)
    if (part := dict(network.named_modules()).get(method)) is None:
        return None
    if own := [name for name in method.split(".") if name in names]:
        return own[:1]
    return part.inputs_used(names) if can_plan(part) else None


def _check_method(network: Module, method: str) -> None:
    if isinstance(network, TorchModule):
        found = network.has(method)
    else:
        found = method in dict(network.named_modules()) or callable(getattr(network, method, None))
    if not (method and found):
        raise ConfigurationError(
            f"The network has no method or submodule {method!r}. Print it to see its submodules."
        )


def _by_rows(outputs: Any) -> Any:
    """Rebuild the outputs in plain dicts and tuples, without lone numbers such as a loss."""
    if isinstance(outputs, np.ndarray):
        return outputs if outputs.ndim else None
    kept = {name: _by_rows(one) for name, one in (trees.members(outputs) or {}).items()}
    if all(one is None for one in kept.values()):
        return None
    if 0 in kept and not isinstance(outputs, dict):
        return tuple(kept.values())
    return {name: one for name, one in kept.items() if one is not None}


def _concatenate(parts: Sequence[Array]) -> Array:
    """Parts that were padded to different lengths are filled up with NaN, or integers with 0."""
    longest = np.max([part.shape for part in parts], axis=0)
    filler = np.nan if parts[0].dtype.kind == "f" else 0

    def pad(part: Array) -> Array:
        room = [(0, 0), *((0, more) for more in (longest - part.shape)[1:])]
        return np.pad(part, room, constant_values=filler) if np.any(room) else part

    return np.concatenate(list(map(pad, parts)))
