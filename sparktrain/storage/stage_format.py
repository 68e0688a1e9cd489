"""How a Spark ML stage is laid out in its folder.

`metadata` has the Params as Spark ML writes them, and `data` and `initial` have files as rows of
Parquet. Overwriting adds a *generation*: subfolders whose names end with it, and then a file in
`metadata` that names it. The highest generation in `metadata` is the stage, and all lower ones may
be removed. So a stage is replaced in one step, without renaming a folder.
"""

from __future__ import annotations

import json
import logging
import re
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sparktrain._util.logging import swallowed
from sparktrain.errors import StorageError
from sparktrain.storage.folder import Folder
from sparktrain.storage.lock import in_turn
from sparktrain.storage.plain_folder import is_own
from sparktrain.storage.stage_files import Row, read_rows, write_rows

logger = logging.getLogger(__name__)

METADATA, DATA, INITIAL = "metadata", "data", "initial"
_GENERATION = re.compile(rf"(?:{DATA}-|{INITIAL}-|_sparktrain-new-)?(\d{{9}}-[0-9a-f]{{12}})")
_FIRST_SAVE = re.compile(rf"{METADATA}|{DATA}|{INITIAL}|\.?(_SUCCESS|part-).*")


def next_generation(names: Iterable[str]) -> str:
    """It is higher than that of any of a folder's `names`, even of a save still under way."""
    highest = max(map(generation_in, names), default="")
    return f"{int(highest[:9] or 0) + 1:09d}-{uuid.uuid4().hex[:12]}"


def generation_in(name: str) -> str:
    """It is empty, and so the lowest, for what a first save wrote."""
    return found[1] if (found := _GENERATION.fullmatch(name)) else ""


def generation_of(metadata: Mapping[str, Any]) -> str:
    return str(metadata.get("generation", ""))


def subfolder(part: str, metadata: Mapping[str, Any]) -> str:
    return f"{part}-{generation_of(metadata)}".rstrip("-")


def stage_rows(folder: Folder) -> Iterable[Row]:
    """The files of the model that a stage holds, or an empty list."""
    return read_rows(folder.child(subfolder(DATA, read_metadata(folder))))


def write_stage(
    folder: Folder, metadata: Mapping[str, Any], files: Mapping[str, Path], *, overwrite: bool
) -> None:
    """`files` has a local folder for each subfolder."""
    folder.child(METADATA).keep_modes()
    folder.keep_modes()
    with in_turn(folder, METADATA):
        outdated = [name for name in folder.names() if not is_own(name)]
        if outdated and not overwrite:
            raise StorageError(
                f"{folder.location} already exists. Use write().overwrite(), or another path."
            )
        generation = next_generation([*outdated, generation_of(read_metadata(folder))])
        metadata = {**metadata, "generation": generation} if outdated else metadata
        try:
            for part, source in files.items():
                write_rows(source, folder.child(subfolder(part, metadata)))
        except BaseException:
            for part in files:
                with swallowed(logger, "removing a failed save's files", StorageError):
                    folder.child(subfolder(part, metadata)).remove()
            raise
        lines = folder.child(METADATA)
        outdated_lines = [f"{METADATA}/{name}" for name in lines.names()]
        lines.add_lines([json.dumps(metadata)])  # readers pass over one that is cut off
        for name in sorted({*outdated, *outdated_lines} - {METADATA}, key="model.json".__ne__):
            folder.child(name).remove()  # that manifest first, since st.load prefers it


def stage_names(folder: Folder) -> list[str]:
    """The names that a stage of ours has in `folder`. Any other Spark ML model is an error."""
    names = folder.names()
    generations = [name for name in names if generation_in(name)]  # also of a killed overwrite
    if METADATA not in names or not (metadata := read_metadata(folder)):
        return generations
    if not str(metadata["class"]).startswith("sparktrain."):
        raise StorageError(
            f"{folder.location} holds a {metadata['class']} of Spark ML, which Model.save does not "
            "replace. Remove it, or name another path."
        )
    return [*filter(_FIRST_SAVE.fullmatch, names), *generations]


def parse_metadata(line: str | bytes) -> dict[str, Any]:
    try:
        metadata = json.loads(line)
    except ValueError:
        return {}
    return metadata if isinstance(metadata, dict) and "class" in metadata else {}


def read_metadata(folder: Folder) -> dict[str, Any]:
    """Read the newest generation's. It is empty if no line in `metadata` is Spark ML's."""
    lines = _parts(folder.child(METADATA))
    return max(filter(None, map(parse_metadata, lines)), key=generation_of, default={})


def _parts(folder: Folder) -> list[bytes]:
    return [folder.get(name) for name in folder.names() if name.startswith("part-")]
