"""A temporary folder that doesn't stay for good, even if its process is killed."""

from __future__ import annotations

import contextlib
import glob
import logging
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sparktrain._util.logging import swallowed

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """It is locked while in use, so that a later fit can remove one whose owner was killed."""
    prefix = f"sparktrain-scratch-{socket.gethostname()}-"  # a lock may hold on one host only
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        _try_lock(folder, stack)
        # An empty one may be so new that its owner has yet to lock it.
        files = glob.glob(f"{prefix}*/*", root_dir=folder.parent)
        for other in {folder.parent / Path(file).parent for file in files}:
            with contextlib.ExitStack() as lock:
                if _try_lock(other, lock):
                    shutil.rmtree(other, ignore_errors=True)
        yield folder


def _try_lock(folder: Path, stack: contextlib.ExitStack) -> bool:
    """Lock a folder until `stack` closes or the process ends. Return whether that worked."""
    with swallowed(logger, f"locking {folder}", ImportError, OSError, level=logging.DEBUG):
        import fcntl  # Windows has none

        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
