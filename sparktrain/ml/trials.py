"""Telling the fits of a tuner from others, and a checkpoint folder for each."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from sparktrain.model import Model
from sparktrain.pyfunc import MLflow
from sparktrain.report.callbacks import Callback

_FOLDER_LOCKS: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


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
def trial_folder(folder: str, settings: Mapping[str, Any]) -> Iterator[str]:
    """It is named after all that sets the trial apart, so a tuner that is run again resumes."""
    digest = hashlib.sha256(repr(sorted(settings.items())).encode()).hexdigest()
    path = f"{folder.rstrip('/')}/trial-{digest[:16]}"
    with _FOLDER_LOCKS[path]:  # trials that differ only in a later stage are one fit
        yield path


def active_run_id(callbacks: Iterable[Any]) -> str | None:
    """Of this thread, if one of the callbacks logs to MLflow."""
    if not any(isinstance(one, MLflow) for one in callbacks):
        return None
    import mlflow

    run = mlflow.active_run()
    return str(run.info.run_id) if run else None


class EstimatorRun(Callback):
    """An `MLflow` in an estimator's fit, which also logs the Params and the model's own scores.

    A tuner's trial gets a run of its own, within `parent` or else this thread's active run.
    """

    def __init__(
        self,
        tracker: MLflow,
        params: Mapping[str, Any],
        scores_of: Callable[[Model], Mapping[str, float]],
        *,
        is_trial: bool,
        parent: str | None,
    ) -> None:
        self._given = tracker
        self._tracker = copy.copy(tracker) if is_trial else tracker  # trials may run at once
        self._params, self._scores_of, self._is_trial = params, scores_of, is_trial
        self._parent, self._has_started = parent, False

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
                mlflow.log_metrics(dict(self._scores_of(model)), run_id=self._tracker.run_id)
        finally:
            self._tracker.on_end(model)
            if self._is_trial and self._has_started:
                mlflow.end_run("FAILED" if model is None else "FINISHED")
                vars(self._given).update(vars(self._tracker))
