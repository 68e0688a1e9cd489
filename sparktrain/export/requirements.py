"""What a model needs where it is served: libraries from an index, and source that is on none."""

from __future__ import annotations

import dis
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import io
import re
import sys
import types
import zipfile
import zipimport
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sparktrain._util import version

_OURS = "sparktrain"
_MODULE_SUFFIXES = ".py", *importlib.machinery.EXTENSION_SUFFIXES
_NEEDED_TO_PREDICT = "cloudpickle", "fsspec", "numpy", "pandas", "pyarrow"


class Needs(NamedTuple):
    """The names of installed distributions, and the content of source files by their paths."""

    libraries: list[str]
    sources: dict[str, bytes]

    def write_sources(self, folder: Path) -> list[Path]:
        """Returns the path of each top-level module or package."""
        for name, content in self.sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return sorted(folder.iterdir())

    def pip_requirements(self, given: str | Iterable[str]) -> list[str]:
        """Return those `given`, or in that file, and pin each other library's version."""
        lines = Path(given).read_text().splitlines() if isinstance(given, str) else list(given)
        named = {_normal(re.split(r"[^\w.-]", line.strip())[0]) for line in lines}
        others = (name for name in self.libraries if _normal(name) not in named)
        # A local version, such as torch's "+cpu", is on no public index.
        pins = (f"{x}=={importlib.metadata.version(x).partition('+')[0]}" for x in others)
        return [*pins, *lines]


def needs_of(value: Any) -> Needs:
    """Find what unpickling `value` imports, and what its functions and user modules import."""
    libraries = set(_NEEDED_TO_PREDICT)
    sources = {name: text for name, (text, _) in version.sources().items()}  # it is on no index
    seen, waiting = {_OURS, "__main__", *sys.stdlib_module_names}, _modules_in_pickle(value)
    while waiting := waiting - seen:
        seen.add(name := waiting.pop())
        for root in _roots(name):
            if {"site-packages", "dist-packages"}.intersection(Path(str(root)).parts):
                libraries.update(_distributions().get(name, ()))
                continue
            own = dict(_modules(root, name if root.is_dir() else root.name))
            sources = own | sources
            waiting |= _modules_in_source(own)
    return Needs(sorted(libraries), sources)


def _modules_in_pickle(value: Any) -> set[str]:
    import cloudpickle

    found: set[str] = set()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """Notes the top-level module of all that it writes."""

        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, types.CodeType):
                found.update(_imports(obj))
            elif isinstance(obj, types.ModuleType):
                found.add(obj.__name__)
            reduced = super().reducer_override(obj)
            is_named = isinstance(obj, type | types.FunctionType | types.BuiltinFunctionType)
            if is_named and reduced is NotImplemented:  # so it is imported, and not copied
                found.add(obj.__module__ or "builtins")
            return reduced

    Pickler(io.BytesIO()).dump(value)
    return {name.partition(".")[0] for name in found}


def _modules(entry: Any, path: str) -> Iterator[tuple[str, bytes]]:
    """Yield only what can be imported. Folders hold secrets too, and links lead anywhere."""
    if entry.is_file() and path.endswith(_MODULE_SUFFIXES):
        yield path, entry.read_bytes()
    for inner in entry.iterdir() if entry.is_dir() else ():
        name, inner_path = inner.name.partition(".")[0], f"{path}/{inner.name}"
        is_link = isinstance(inner, Path) and inner.is_symlink()
        if name.isidentifier() and (not is_link or _module_name(inner_path) in sys.modules):
            yield from _modules(inner, inner_path)


def _module_name(path: str) -> str:
    return path.partition(".")[0].removesuffix("/__init__").replace("/", ".")


def _modules_in_source(sources: dict[str, bytes]) -> set[str]:
    """Of a package, only its top and the modules that have been imported count."""
    names = {path: _module_name(path) for path in sources if path.endswith(".py")}
    used = (path for path, name in names.items() if "." not in name or name in sys.modules)
    codes = (compile(sources[path], path, "exec") for path in used)
    return {module.partition(".")[0] for code in codes for module in _imports(code)}


def _imports(code: types.CodeType) -> Iterator[str]:
    """Skip relative imports, whose names might be those of any folder beside the program."""
    steps = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for at, one in enumerate(steps):
        if one.opname == "IMPORT_NAME" and steps[at - 2].argval == 0:  # that is its level
            yield one.argval
        elif isinstance(one.argval, types.CodeType):
            yield from _imports(one.argval)


def _roots(name: str) -> list[Any]:
    """A module's file or a package's folders. There are none after an `import` that may fail."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # a module that was made at run time
        return []
    if spec is None:
        return []
    paths = list(map(Path, spec.submodule_search_locations or filter(None, [spec.origin])))
    if not isinstance(spec.loader, zipimport.zipimporter):
        return paths
    archive = spec.loader.archive  # as --py-files gives
    return [zipfile.Path(archive) / path.relative_to(archive).as_posix() for path in paths]


@functools.cache
def _distributions() -> Any:
    return importlib.metadata.packages_distributions()


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
