"""The state store. Most of its tests lower the size from which a state counts as large."""

_SIZES = (
    "fit.spec._DRAWN_AT_ONCE_BYTES",
    "runtime.spark.runtime.LARGE_BYTES",
    "storage.array_files.LARGE_BYTES",
    "storage.model_format.LARGE_BYTES",
    "storage.slices.LARGE_BYTES",
    "strategies.ring.strategy.LARGE_BYTES",
    "strategies.ring.strategy._RESENT_BYTES",
)


def treat_as_large(monkeypatch):
    """Only the driver decides that, so its workers need no patch."""
    for name in _SIZES:
        monkeypatch.setattr(f"sparktrain.{name}", 0)
    monkeypatch.setattr("sparktrain.state.weights._LEAST_MAPPED_BYTES", 64)
