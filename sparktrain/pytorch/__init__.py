"""Torch modules, optimizers and losses. torch is imported only once one of them is made."""

import importlib
from typing import Any


class _LazyTorch:
    """Stands for the module `torch`, and imports it when an attribute is first read."""

    def __getattr__(self, name: str) -> Any:
        module = importlib.import_module("torch")
        self.__dict__ = vars(module)  # so that later reads are as fast as the module's own
        return getattr(module, name)


torch: Any = _LazyTorch()
