"""Imports point down, and executors need only numpy and pyarrow."""

import ast
import subprocess
import sys

import pytest

from tests.conftest import ROOT

PACKAGE = ROOT / "sparktrain"
# From the bottom up. A module may import its own package, and the layers below.
LAYERS = [
    ["errors", "_html", "_libraries", "_logging", "_numpy_pickles", "_position", "_version"],
    ["_forks"],
    ["_arrays", "_checks", "_described"],
    ["_blas", "_trees", "kernels"],
    ["collective", "data", "nn", "optim", "triggers"],
    ["metrics"],
    ["fit"],
    ["worker"],
    ["backends", "storage"],
    ["report", "spark"],
    ["strategies", "tabular"],
    ["export.onnx"],
    ["arguments", "fingerprint", "model"],
    ["export", "fit.loop"],
    ["trainer", "pyfunc"],
    ["ml"],
    ["_moved"],
    ["__init__"],
    ["cli"],
    ["__main__"],
]
HEIGHTS = {part: height for height, parts in enumerate(LAYERS) for part in parts}
MAY_IMPORT_PYSPARK = (
    *("arguments", "cli", "ml", "model", "spark", "trainer"),
    *("strategies.distbelief.accumulator", "strategies.distbelief.block_store"),
    "strategies.distbelief.task",
    *("tabular.fitting", "tabular.importances", "tabular.predictions", "tabular.roles"),
)
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}


def within(module, part):
    return f"{module}.".startswith(f"{part}.")


def part_of(module):
    """The entry of `LAYERS` that a module belongs to. What `sparktrain` exports is `__init__`'s."""
    return max((part for part in HEIGHTS if within(module, part)), key=len, default="__init__")


def imports(node, for_annotations=False):
    """Each name that is imported, also inside functions, and whether only for annotations."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, for_annotations) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ((f"{node.module}.{alias.name}", for_annotations) for alias in node.names)
    guarded = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in ast.iter_child_nodes(node):
        yield from imports(child, for_annotations or guarded)


def upward_imports(module, source):
    own = part_of(module)
    for name, for_annotations in imports(ast.parse(source)):
        if not within(name, "sparktrain"):
            continue
        other = part_of(name.removeprefix("sparktrain."))
        # Errors and callbacks are handed the fitted model, and say so in their annotations.
        names_the_model = for_annotations and other == "model"
        if other != own and HEIGHTS[other] >= HEIGHTS[own] and not names_the_model:
            yield name


def test_every_module_has_a_layer():
    assert {module for module in MODULES if part_of(module) == "__init__"} == {"__init__"}
    assert set(HEIGHTS) == set(map(part_of, MODULES))


def test_no_import_runs_upward():
    found = {name: list(upward_imports(name, path.read_text())) for name, path in MODULES.items()}
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from sparktrain.runtime.spark.jobs import run_job",
        "from sparktrain import Trainer",
        "def late():\n    import sparktrain.strategies.loop",
        "if TYPE_CHECKING:\n    from sparktrain.strategies import base",
    ],
)
def test_an_upward_import_would_be_found(source):
    assert list(upward_imports("worker.cache", source))


def test_only_some_modules_import_pyspark():
    users = {
        module
        for module, path in MODULES.items()
        for name, _ in imports(ast.parse(path.read_text()))
        if within(name, "pyspark") or within(name, "py4j")
    }
    allowed = {one for one in users if any(within(one, part) for part in MAY_IMPORT_PYSPARK)}
    assert users == allowed
    assert all(any(within(one, part) for one in users) for part in MAY_IMPORT_PYSPARK)


def test_importing_needs_only_numpy_and_pyarrow():
    script = """
import sys, numpy, pyarrow
before = set(sys.modules)
import sparktrain
loaded = {name.split(".")[0] for name in set(sys.modules) - before}
print(*loaded - sys.stdlib_module_names - {"numpy", "pyarrow"}, sep="\\n")
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    # Compiled parts of numpy register Cython's runtime as modules.
    others = [name for name in printed.split() if "cython" not in name]
    assert [name for name in others if not name.startswith("_sysconfigdata")] == ["sparktrain"]
