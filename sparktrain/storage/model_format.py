"""How a fitted model is laid out in its folder.

`model.json` describes whatever is built in, `weights.safetensors` has the arrays, and `code.pkl`
has the parts that are their author's own code. Each vocabulary has an Arrow file.
Earlier formats only lack things, which docs/models.md lists, so one reader serves all.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.described import NotBuiltInError, as_it_is, from_json
from sparktrain.data.columns import Columns
from sparktrain.data.id_table import IdTable
from sparktrain.data.vocabulary import KnownIds
from sparktrain.errors import StorageError
from sparktrain.nn import ties
from sparktrain.objective.objective import OutputSignature
from sparktrain.state.arrays import AnyArray, load
from sparktrain.state.safetensors import Layout, list_arrays
from sparktrain.state.training import LARGE_BYTES
from sparktrain.state.weights import model_weights, references
from sparktrain.storage import pickling
from sparktrain.storage.array_files import MAPPED_IDS_BYTES, hold_file
from sparktrain.storage.folder import Chunks, Folder, with_nan
from sparktrain.storage.lock import in_turn
from sparktrain.storage.stage_files import unpack_folder
from sparktrain.storage.stage_format import METADATA, stage_names, stage_rows

Entries: TypeAlias = Sequence[Mapping[str, Any]]  # a list in the manifest, such as the history

FORMAT_VERSION = 3
CODE = "code.pkl"
_MANIFEST = "model.json"
_WEIGHTS = "weights.safetensors"


@dataclass(frozen=True, eq=False)
class ModelContents:
    """All that a model is, but for the record of its fit.

    Attributes:
        parts: The network, the loss, the metrics and so on, less any that were not trusted.
        signature: What the fit learned of the network's outputs.
        rows_at_once: The most rows to give a `collate`.
    """

    parts: dict[str, Any]
    weights: Mapping[str, Array]
    dtype: np.dtype
    columns: Columns
    signature: OutputSignature | None = None
    rows_at_once: int | None = None


def write_model(
    folder: Folder, model: ModelContents, history: Entries, events: Entries, *, overwrite: bool
) -> None:
    described, code = {}, {}
    for name, part in model.parts.items():
        try:
            described[name] = as_it_is(part)
        except NotBuiltInError:
            code[name] = part
    content = {
        "dtype": model.dtype.name,
        "parts": described,
        "columns": model.columns.to_json(),
        "traits": model.signature and asdict(model.signature),
        "rows_at_once": model.rows_at_once,
        "weights": list(model.weights),
        "history": list(history),
        "events": events,
    }
    if "network" in described and (aliases := ties.aliases(model.parts["network"])):
        content["ties"] = aliases
    layout = Layout(references(model.weights))
    if layout.size > LARGE_BYTES:  # so that the model opens without this file being fetched
        content["weights_header"] = layout.header
    files: dict[str, bytes | Chunks] = {_WEIGHTS: layout.chunks}
    if vocabularies := model.columns.known_ids():
        content["vocabularies"] = _add_vocabularies(vocabularies, files)
    if code:
        files[CODE] = pickling.dumps(code)
    with in_turn(folder, _MANIFEST):
        if not (overwrite or folder.is_free()):
            raise StorageError(
                f"{folder.location} is not empty. Pass overwrite=True, or another path."
            )
        folder.write("model", FORMAT_VERSION, content, files, outdated=stage_names(folder))


def read_model(folder: Folder, *, trust: bool) -> tuple[ModelContents, Entries, Entries]:
    return folder.read_consistently(lambda: _read(folder, trust=trust))


def _read(folder: Folder, *, trust: bool) -> tuple[ModelContents, Entries, Entries]:
    names = folder.names()
    if METADATA in names and _MANIFEST not in names and (rows := stage_rows(folder)):
        with unpack_folder(rows) as copy:
            return _read(Folder(f"file://{copy}"), trust=trust)
    manifest = folder.manifest("model", FORMAT_VERSION)
    # First the bytes, so that an overwrite has the least time in which to remove them.
    weights = _open_weights(folder, manifest)
    vocabularies = _open_vocabularies(folder, manifest)
    code = folder.read(manifest, CODE) if trust and CODE in manifest["files"] else None
    parts = {name: from_json(part) for name, part in manifest["parts"].items()}
    if "ties" in manifest:
        ties.tie(parts["network"], manifest["ties"])
    if code:
        parts |= pickle.loads(code)
    columns = Columns.from_json(manifest["columns"])
    if vocabularies:
        columns = columns.with_known_ids(vocabularies)
    contents = ModelContents(
        parts=parts,
        weights=model_weights({name: weights[name] for name in manifest["weights"]}),
        dtype=np.dtype(manifest["dtype"]),
        columns=columns,
        signature=OutputSignature(**manifest["traits"]) if manifest.get("traits") else None,
        rows_at_once=manifest.get("rows_at_once"),
    )
    return contents, with_nan(manifest["history"]), manifest["events"]


def _open_weights(folder: Folder, manifest: Mapping[str, Any]) -> Mapping[str, AnyArray]:
    """Small weights are read at once, so that any damage shows now."""
    file = hold_file(folder, **manifest["files"][_WEIGHTS])
    if file.size > LARGE_BYTES:
        return list_arrays(file, manifest.get("weights_header"))
    file.verify()
    return {name: load(array) for name, array in list_arrays(file).items()}


def _add_vocabularies(
    vocabularies: Mapping[Any, KnownIds], files: dict[str, bytes | Chunks]
) -> Entries:
    """Add a file for each distinct vocabulary, and return the entries for the manifest."""
    names: dict[IdTable, str] = {}
    entries = []
    for (role, name), known in vocabularies.items():
        if (table := known.table) not in names:
            names[table] = f"vocabulary-{len(names)}.arrow"
            files[names[table]] = table.file.chunks if table.file else known.to_bytes()
        entries.append(
            {role: name, "file": names[table], "min_count": known.min_count, "header": known.header}
        )
    return entries


def _open_vocabularies(folder: Folder, manifest: dict[str, Any]) -> dict[Any, KnownIds]:
    """Inputs that share a file may read it under different collations."""
    opened: dict[str, tuple[KnownIds, Any]] = {}
    found = {}
    for entry in manifest.get("vocabularies", ()):
        file, header = entry["file"], entry.get("header")
        if file not in opened:
            opened[file] = _open_vocabulary(folder, manifest, entry), header
        known, first_header = opened[file]
        role = "input" if "input" in entry else "label"
        found[role, entry[role]] = known if header == first_header else known.with_header(header)
    return found


def _open_vocabulary(
    folder: Folder, manifest: dict[str, Any], entry: Mapping[str, Any]
) -> KnownIds:
    """A small one is read at once. On other storage, an overwrite spares only the largest files."""
    listed, header = manifest["files"][entry["file"]], entry.get("header")
    if header and listed["size"] > (MAPPED_IDS_BYTES if folder.local_path else LARGE_BYTES):
        file = hold_file(folder, **listed, is_lazy=True)
        return KnownIds.from_file(file, entry["min_count"], header)
    return KnownIds.from_bytes(folder.read(manifest, entry["file"]), entry["min_count"], header)
