"""Going away."""

from sparktrain.runtime.slots import first_slots

__all__ = ["first_slots"]
