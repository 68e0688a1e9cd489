"""Every module logs below the logger "sparktrain", which is quiet until a program sets it up."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

PACKAGE_LOGGER = logging.getLogger("sparktrain")
PACKAGE_LOGGER.addHandler(logging.NullHandler())

_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


@contextlib.contextmanager
def swallowed(
    logger: logging.Logger, doing: str, *kinds: type[BaseException], level: int = logging.INFO
) -> Iterator[None]:
    """Like `contextlib.suppress`, but the error is logged."""
    try:
        yield
    except kinds as error:
        logger.log(level, "Ignored an error while %s: %r", doing, error)


def log_to_standard_error(level: int) -> None:
    """For the processes that no user sets up: Spark's Python workers, and the command line."""
    PACKAGE_LOGGER.setLevel(level)
    handlers = [*PACKAGE_LOGGER.handlers, *logging.getLogger().handlers]
    if level < logging.WARNING and all(isinstance(one, logging.NullHandler) for one in handlers):
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(_FORMAT))
        PACKAGE_LOGGER.addHandler(handler)
