"""How a Spark ML stage is laid out in its folder.

`metadata` has the Params as Spark ML writes them, and `data` and `initial` have files as rows of
Parquet. Overwriting adds a *generation*: subfolders whose names end with it, and then a file in
`metadata` that names it. The highest generation in `metadata` is the stage, and all lower ones may
be removed. So a stage is replaced in one step, with no lock and without renaming a folder.
"""

from __future__ import annotations

import io
import json
import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from sparktrain.errors import StorageError
from sparktrain.storage.folder import OWN, Folder
from sparktrain.storage.lock import in_turn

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


def stage_rows(folder: Folder) -> list[tuple[Any, ...]]:
    """The files of the model that a stage holds."""
    return packed_files(folder, subfolder(DATA, read_metadata(folder)))


def packed_files(folder: Folder, name: str) -> list[tuple[Any, ...]]:
    """Read the rows of a stage's subfolder, without Spark."""
    import pyarrow.parquet as pq

    data = folder.child(name)
    try:
        tables = [pq.ParquetFile(io.BytesIO(part)).read() for part in _parts(data)]
    except (OSError, ValueError) as error:
        raise StorageError(f"Could not read {data.location}: {error}") from None
    return [tuple(row.values()) for table in tables for row in table.to_pylist()]


def write_stage(
    folder: Folder, metadata: Mapping[str, Any], files: Mapping[str, list[Any]], *, overwrite: bool
) -> None:
    """Write a stage without Spark. `files` has the rows of each subfolder."""
    import pyarrow.parquet as pq

    folder.keep_modes()
    with in_turn(folder, METADATA):
        outdated = [name for name in folder.names() if not name.startswith(OWN)]
        if outdated and not overwrite:
            raise StorageError(
                f"{folder.location} already exists. Use write().overwrite(), or another path."
            )
        generation = next_generation([*outdated, generation_of(read_metadata(folder))])
        metadata = {**metadata, "generation": generation} if outdated else metadata
        for part, rows in files.items():
            table = pa.table(list(zip(*rows, strict=True)), names=["name", "offset", "data"])
            pq.write_table(table, content := io.BytesIO())
            folder.child(subfolder(part, metadata)).put("part-00000.parquet", content.getvalue())
        lines = folder.child(METADATA)
        outdated_lines = [f"{METADATA}/{name}" for name in lines.names()]
        lines.replace_file(f"part-{generation}.txt", json.dumps(metadata).encode())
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
