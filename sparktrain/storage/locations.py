"""Paths as Spark users write them, in the form that fsspec reads."""

from __future__ import annotations

import os
import re
from typing import TypeAlias
from urllib.parse import unquote

from sparktrain.errors import StorageError

Location: TypeAlias = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(/+)")
# For these, a path with no host means the default file system. The others need a bucket.
_HOSTLESS = ("dbfs", "file", "hdfs", "memory", "viewfs")
# A password may hold a slash or an @, as the keys in s3a://key:secret@bucket do. A port is none.
_SECRET = re.compile(
    r"(://?[^\s/:@\[]*:)(?!\d+/)\S+(?=@)|(https?://)[^\s/:@]+(?=@)|([?&][\w.-]+=)[^\s&'\"]+"
)


def has_scheme(location: Location) -> bool:
    """Whether it names a file system, as `s3://b/m` and `dbfs:/m` do."""
    text = os.fspath(location)
    return "://" in text or bool(_SCHEME.match(text))


def normalize(location: Location) -> str:
    """Hadoop reads `hdfs:/m` as a URI, which fsspec would take for a local folder `hdfs:`."""
    text = os.fspath(location)
    found = _SCHEME.match(text)
    if not found or found[2] != "/":
        return text
    scheme, path = found[1].lower(), text[found.end() :]
    if scheme in _HOSTLESS:
        return f"{scheme}:///{path}"
    path = redact(text)[found.end() :]
    raise StorageError(
        f"{scheme}:/{path} names no bucket or host. Write {scheme}://{path}, as a string, since "
        f"Path drops one of the slashes. For a local folder of that name, write ./{scheme}:/{path}."
    )


def local_path(location: Location) -> str | None:
    """Its path on this machine, or None if it lies on another file system."""
    text = os.fspath(location)
    if not has_scheme(text):
        return text
    return re.sub(r"^file:(//)?", "", text) if text.startswith("file:") else None


def redact(text: Location) -> str:
    """A location, or any text, with *** for the passwords, tokens and query values of its URIs."""

    def hide(uri: re.Match[str]) -> str:
        return _SECRET.sub(lambda found: f"{found[1] or found[2] or found[3]}***", uri[0])

    return re.sub(r"(?:https?)?:/\S+", hide, os.fspath(text))


def without_secrets_of(location: str, text: str) -> str:
    """For a library's message, which may quote a password apart from its URI."""
    for found in _SECRET.finditer(location):
        if found[1] and (password := found[0][len(found[1]) :]):
            text = text.replace(password, "***").replace(unquote(password), "***")
    return redact(text)


def escape_pattern(path: object) -> str:
    """Spark's readers take a path for a pattern."""
    return re.sub(r"[*?\[\]{}\\]", r"\\\g<0>", str(path))
