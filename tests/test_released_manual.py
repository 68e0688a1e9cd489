"""The examples in the manuals of earlier releases run unchanged."""

import json

import pytest

from tests.releases import RELEASES
from tests.test_docs import PAGES, examples, run_examples

pytestmark = pytest.mark.slow
TODAY = {page.name: [block.lstrip("\n") for block in examples(page)] for page in PAGES}
# A page whose examples are still today's is run by tests/test_docs.py.
REWRITTEN = [
    pytest.param(page, blocks, id=f"{release}-{page}")
    for release, folder in RELEASES.items()
    for page, blocks in json.loads((folder / "manual.json").read_text()).items()
    if blocks != TODAY.get(page)
]


@pytest.mark.parametrize(("page", "blocks"), REWRITTEN)
def test_examples_run(page, blocks, spark, tmp_path, monkeypatch):
    run_examples(blocks, page, spark, tmp_path, monkeypatch)
