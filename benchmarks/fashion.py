"""Fashion-MNIST (Xiao, Rasul and Vollgraf 2017, MIT licence), as Debian packages it."""

from __future__ import annotations

import gzip
import os
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load(part: str) -> tuple[np.ndarray, np.ndarray]:
    """The "train" or "test" images as rows of 784 values from 0 to 1, and their labels."""
    prefix = FOLDER / {"train": "train", "test": "t10k"}[part]
    if not FOLDER.exists():
        raise SystemExit(f"No {FOLDER}. Install dataset-fashion-mnist, or set FASHION_MNIST.")
    images = gzip.decompress(Path(f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress(Path(f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
    return pixels / np.float32(255), np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)
