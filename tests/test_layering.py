"""Imports point down, folders stay small, and executors need only numpy and pyarrow."""

import ast
import collections
import graphlib
import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT

PACKAGE = ROOT / "sparktrain"
# From the bottom up. A module may import its own package, and the layers below.
LAYERS = [
    ["errors"],
    ["_util"],
    ["kernels"],
    ["collective", "data", "nn", "optim", "triggers"],
    ["metrics"],
    ["objective"],
    ["state"],
    ["fit"],
    ["worker"],
    ["pytorch"],
    ["storage"],
    ["report", "runtime"],
    ["inference"],
    ["fingerprint"],
    ["tabular"],
    ["export"],
    ["model"],
    ["strategies"],
    ["trainer", "pyfunc"],
    ["ml"],
    ["files"],
    ["__init__"],
    ["cli"],
    ["__main__"],
]
HEIGHTS = {part: height for height, parts in enumerate(LAYERS) for part in parts}
MAY_IMPORT_PYSPARK = (
    "runtime.spark",
    "tabular.fitting.spark_rows",
    "ml",
    "files",
    "cli",
    "strategies.distbelief.accumulator",
)
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
TREES = {module: ast.parse(path.read_text()) for module, path in MODULES.items()}


def within(module, part):
    return f"{module}.".startswith(f"{part}.")


def imports(node, *, annotations=True):
    """Each name that is imported, also inside functions."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif annotations or not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test)):
        for child in ast.iter_child_nodes(node):
            yield from imports(child, annotations=annotations)


def own_imports(tree):
    """The modules of sparktrain that it imports."""
    for name in imports(tree):
        if within(name, "sparktrain"):
            path = name.removeprefix("sparktrain.")
            candidates = path, path.rpartition(".")[0]
            yield next((one for one in candidates if one in MODULES), "__init__")


def upward_imports(module, tree):
    own = module.partition(".")[0]
    for name in own_imports(tree):
        other = name.partition(".")[0]
        if other != own and HEIGHTS[other] >= HEIGHTS[own]:
            yield f"{module} imports {name}"


def test_every_package_has_a_layer():
    assert {module.partition(".")[0] for module in MODULES} == set(HEIGHTS)


def test_no_import_runs_upward():
    found = {one for module, tree in TREES.items() for one in upward_imports(module, tree)}
    assert not found, "\n".join(sorted(found))


@pytest.mark.parametrize(
    "source",
    [
        "from sparktrain.model import Model",
        "from sparktrain import Trainer",
        "def late():\n    import sparktrain.trainer",
        "if TYPE_CHECKING:\n    from sparktrain import strategies",
    ],
)
def test_an_upward_import_would_be_found(source):
    assert list(upward_imports("worker.cache", ast.parse(source)))


def test_no_modules_import_each_other():
    graph = {module: set(own_imports(tree)) - {module} for module, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_a_folder_shows_at_a_glance_what_it_holds():
    counts = collections.Counter(path.parent for path in PACKAGE.rglob("[!_]*.py"))
    assert {folder.name: count for folder, count in counts.items() if count > 16} == {}


def test_only_some_packages_run_pyspark():
    users = {
        module
        for module, tree in TREES.items()
        for name in imports(tree, annotations=False)
        if within(name, "pyspark") or within(name, "py4j")
    }
    others = {one for one in users if not any(within(one, part) for part in MAY_IMPORT_PYSPARK)}
    assert users and not others, sorted(others)


def test_the_architecture_page_lists_the_layers():
    page = (ROOT / "docs" / "architecture.md").read_text().partition("## Layers\n")[2]
    cells = [line.split("|")[1] for line in page.splitlines() if line.startswith("| `")]
    assert [re.findall(r"`(\w+)", cell) for cell in reversed(cells)] == LAYERS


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
