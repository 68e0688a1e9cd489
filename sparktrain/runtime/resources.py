"""Going away."""

from typing import Any

from sparktrain.runtime.task import current_resources


def resources_of(context: Any) -> Any:
    return current_resources()
