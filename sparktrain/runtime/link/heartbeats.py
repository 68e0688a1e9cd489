"""Going away."""

import contextlib
from typing import Any

from sparktrain.runtime.spark.tasks import current_task
from sparktrain.runtime.task import TaskRunner


@contextlib.contextmanager
def beating() -> Any:
    task = current_task((), 2.0)
    with TaskRunner(print, 2.0)._beating(task):
        yield task.tick


def ticking(items: Any, tick: Any) -> Any:
    for item in items:
        tick()
        yield item
