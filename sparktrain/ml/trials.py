"""The fits of a tuner: the rows that they share, and a folder and an MLflow run for each."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import threading
import traceback
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from sparktrain.ml.options import Options
from sparktrain.ml.summary import Summary
from sparktrain.model import Model
from sparktrain.pyfunc import MLflow
from sparktrain.report.callbacks import Callback
from sparktrain.report.history import measured
from sparktrain.runtime.frame import frame_of
from sparktrain.state.arrays import AnyArray, bytes_of
from sparktrain.state.weights import references

T = TypeVar("T")

_FOLDER_LOCKS: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


class SharedRows:
    """A table, and what so many `fits` have computed from it. It frees that after the last one.

    It also does so once no fit is running after one has failed, since the others may never start.
    """

    def __init__(self, data: Any, fits: int = 1) -> None:
        self.data, self.frame = data, frame_of(data)
        self._left, self._running = fits, 0
        self._lock, self._resources = threading.Lock(), contextlib.ExitStack()
        self._results: dict[Hashable, Any] = {}
        self._turns: dict[Hashable, threading.Lock] = {}
        weakref.finalize(self, self._resources.close)  # the caller may not ask for all the fits

    @contextlib.contextmanager
    def in_use(self) -> Iterator[SharedRows]:
        """Count one fit as running while the block runs."""
        with self._lock:
            self._left, self._running = self._left - 1, self._running + 1
        try:
            yield self
        except BaseException:
            self._left = 0
            raise
        finally:
            with self._lock:
                self._running -= 1
                if self._left <= 0 and not self._running:
                    self._results.clear()
                    self._resources.close()

    def once(self, key: Hashable, compute: Callable[[contextlib.ExitStack], T]) -> T:
        """Compute a result unless a fit has done so. `compute` gets the stack for what it holds."""
        with self._turns.setdefault(key, threading.Lock()):
            if key not in self._results:
                self._results[key] = compute(self._resources)
            result: T = self._results[key]
            return result


class Tuning(NamedTuple):
    """What a copy of an estimator knows of the tuner that made it.

    Attributes:
        has_own_folder: Whether the tuner sets `checkpoint` itself.
        run_id: MLflow's run on the tuner's thread. An active run belongs to one thread.
    """

    has_own_folder: bool = False
    run_id: str | None = None
    rows: SharedRows | None = None


def is_trial() -> bool:
    """Whether a tuner or `fitMultiple` is the caller. Spark doesn't tell a stage of a Pipeline."""
    return any(
        frame.f_globals.get("__name__") == "pyspark.ml.tuning"
        or frame.f_code.co_name == "fitSingleModel"
        for frame, _ in traceback.walk_stack(None)
    )


def is_being_handed_out() -> bool:
    """Whether `fitMultiple` is the caller. It runs on the tuner's thread, and the trials don't."""
    return any(frame.f_code.co_name == "fitMultiple" for frame, _ in traceback.walk_stack(None))


@contextlib.contextmanager
def checkpoint_folder(options: Options, rows_fingerprint: int) -> Iterator[str | None]:
    """A trial's is named after all that sets it apart, so a tuner that is run again resumes."""
    if not (options.checkpoint and options.trial):
        yield options.checkpoint
        return
    settings = {**options.trial, "rows": rows_fingerprint}
    if isinstance(initial := options.initial, Model):
        settings["initial"] = list(map(_checksum, references(initial.weights).values()))
    digest = hashlib.sha256(repr(sorted(settings.items())).encode()).hexdigest()
    path = f"{options.checkpoint.rstrip('/')}/trial-{digest[:16]}"
    with _FOLDER_LOCKS[path]:  # trials that differ only in a later stage are one fit
        yield path


def active_run_id(callbacks: Iterable[Any]) -> str | None:
    """Return this thread's run, if one of the callbacks logs to MLflow."""
    if not any(isinstance(one, MLflow) for one in callbacks):
        return None
    import mlflow

    run = mlflow.active_run()
    return str(run.info.run_id) if run else None


class EstimatorRun(Callback):
    """An `MLflow` in an estimator's fit, which also logs the Params and the model's own scores.

    A tuner's trial gets a run of its own, within `parent` or else this thread's active run.
    """

    def __init__(self, tracker: MLflow, params: Mapping[str, Any], parent: str | None) -> None:
        self._given, self._params, self._parent = tracker, params, parent
        self._is_trial, self._has_started = is_trial(), False
        self._tracker = copy.copy(tracker) if self._is_trial else tracker  # trials may run at once

    def on_start(self, settings: Mapping[str, Any]) -> None:
        import mlflow

        if self._is_trial:
            parent = mlflow.active_run() or (self._parent and mlflow.get_run(self._parent))
            within = (
                {"parent_run_id": parent.info.run_id, "experiment_id": parent.info.experiment_id}
                if parent
                else {}
            )
            mlflow.start_run(nested=True, **within)
        self._has_started = True
        both = settings.keys() & self._params.keys()  # such as a strategy that was "auto"
        chosen = {f"chosen_{name}": settings[name] for name in both}
        self._tracker.on_start({**settings, **chosen, **self._params})

    def on_epoch(self, entry: Mapping[str, float]) -> None:
        self._tracker.on_epoch(entry)

    def on_end(self, model: Model | None) -> None:
        import mlflow

        try:
            if model is not None:
                scores = {f"best_{x}": y for x, y in measured(Summary(model).entry).items()}
                mlflow.log_metrics(scores, run_id=self._tracker.run_id)
        finally:
            self._tracker.on_end(model)
            if self._is_trial and self._has_started:
                mlflow.end_run("FAILED" if model is None else "FINISHED")
                vars(self._given).update(vars(self._tracker))


def _checksum(array: AnyArray) -> int:
    return functools.reduce(lambda crc, chunk: zlib.crc32(chunk, crc), bytes_of(array), 0)
