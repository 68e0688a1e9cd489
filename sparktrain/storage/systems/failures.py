"""Which failures of storage may pass, and trying again after those."""

from __future__ import annotations

import errno
import logging
import re
import time
from collections.abc import Callable
from typing import TypeVar

from sparktrain.errors import SparkTrainError

logger = logging.getLogger(__name__)

T = TypeVar("T")
PAUSES: tuple[float, ...] = (0.2, 1.0, 4.0)  # in seconds, before each further try

_LASTING = (
    *(FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError),
    *(ArithmeticError, AttributeError, ImportError, LookupError, MemoryError),
    *(NotImplementedError, SparkTrainError, TypeError, ValueError),
)
_LASTING_CODES = {"EDQUOT", "EFBIG", "EINVAL", "ELOOP", "ENAMETOOLONG", "ENOSPC", "EROFS"}
# The clouds' libraries have classes of their own, which share no base.
_LASTING_NAMES = re.compile("Credential|Authentication|Validation")
_MOST_CHARACTERS = 1000


class RefusedError(Exception):
    """Spark can't do this as it is set up, however often it is asked."""


class AccessError(PermissionError):
    """The credentials that Spark has don't allow it."""


class NoFileSystemError(RefusedError):
    """Spark has no file system for a scheme."""


# Under Connect a failure is only text, so Java's classes are known by name. The first match counts.
_JAVA_KINDS: dict[str, type[Exception]] = {
    r"UnsupportedFileSystemException|No FileSystem for scheme|Class \S+ not found"
    r"|NoClassDefFoundError": NoFileSystemError,
    r"(AccessControl|AccessDenied|NoAuthWithAWS|NoAwsCredentials)Exception|Permission denied": (
        AccessError
    ),
    r"FileNotFoundException|\[PATH_NOT_FOUND\]|\.FILE_NOT_EXIST\]": FileNotFoundError,
    r"(AWSBadRequest|ClassNotFound|FileAlreadyExists|IllegalArgument|InvalidPath|KeyProvider"
    r"|NotInMountpoint|ParentNotDirectory|Py4JSecurity|QuotaExceeded|UnknownStore"
    r"|UnsupportedOperation)Exception|No space left|File too large"
    r"|CANNOT_READ_FILE_FOOTER|is not a Parquet file|NO_ACTIVE_SESSION|SESSION_CLOSED": (
        RefusedError
    ),
}


def from_java(text: str) -> Exception:
    """Python's error for one of Spark's, without the frames of its stack."""
    kind = next((kind for words, kind in _JAVA_KINDS.items() if re.search(words, text)), OSError)
    lines = (line for line in text.splitlines() if not re.match(r"\s|JVM stacktrace|$", line))
    return kind(" ".join(dict.fromkeys(lines))[:_MOST_CHARACTERS])


def may_pass(error: Exception) -> bool:
    return not (
        isinstance(error, (RefusedError, *_LASTING))
        or (isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _LASTING_CODES)
        or "No space left" in str(error)  # some libraries drop the code
        or _LASTING_NAMES.search(type(error).__name__)
    )


def retry(call: Callable[[], T], doing: str) -> T:
    for pause in PAUSES:
        try:
            return call()
        except Exception as error:
            if not may_pass(error):
                raise
            # Only its class, since its text may hold a password.
            logger.warning("Could not %s (%s). Trying again.", doing, type(error).__name__)
        time.sleep(pause)
    return call()
