"""Going away."""

from sparktrain.runtime.failures import Restarts

__all__ = ["Restarts"]
