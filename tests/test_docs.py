"""The examples in the README and the docs run as they are written."""

import importlib
import operator
import re

import pytest

from tests import api_reference
from tests.conftest import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """The page's Python blocks, padded so that a traceback gives the page's line numbers."""
    text = page.read_text()
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def page_param(page):
    return pytest.param(page, id=page.name, marks=() if page.stem == "README" else pytest.mark.slow)


@pytest.mark.parametrize("page", [page_param(page) for page in PAGES if examples(page)])
def test_examples_run(page, spark, tmp_path, monkeypatch):
    run_examples(examples(page), str(page), spark, tmp_path, monkeypatch)


def run_examples(blocks, page, spark, tmp_path, monkeypatch):
    if any(re.search(r"^(import|from) torch", block, re.MULTILINE) for block in blocks):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    # Spark reads a relative path from the folder that its JVM started in.
    blocks = [block.replace('"examples/', f'"{ROOT}/examples/') for block in blocks]
    monkeypatch.setattr(type(spark), "stop", lambda self: None)
    before = dict(spark.sql("SET").collect())
    namespace = {"__name__": "__main__", "spark": spark}
    try:
        for example in blocks:
            exec(compile(example, page, "exec"), namespace)
    finally:
        for name in dict(spark.sql("SET").collect()).keys() - before.keys():
            if name.startswith("spark.sparktrain."):
                spark.conf.unset(name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^):#]+)[)#]", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_is_that_of_the_code():
    """If this fails, run `python -m tests.api_reference`, and see that its diff only adds."""
    assert api_reference.PAGE.read_text() == api_reference.reference()


def test_the_architecture_names_code_that_is_where_it_says():
    page = (ROOT / "docs/architecture.md").read_text()
    rows = re.findall(r"\| `([\w.]+)` \| `([\w/]+)\.py` \|", page)
    assert len(rows) > 25
    for name, file in rows:
        module = importlib.import_module(f"sparktrain.{file.replace('/', '.')}")
        assert operator.attrgetter(name)(module).__module__ == module.__name__
