"""Notebooks in a real kernel, whose session has real executors."""

import json
import re
import textwrap

import pytest

from tests.conftest import ROOT

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(400)]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))

# What each notebook must have achieved, as an expression in its namespace.
OUTCOMES = {
    "1-first-fit": "model.evaluate(test)['accuracy'] > 0.95",
    "2-raw-table": "fitted.summary.score > 0.9 and max(tuned.avgMetrics) > 0.9",
    "3-pytorch": "model.history[-1]['val_accuracy'] > 0.93",
    "4-strategies-and-failures": (
        "len(list(Path(tempfile.gettempdir()).glob('crashed-*'))) == 2"
        " and len({one['sum of the last layer'] for one in results.values()}) == 2"
        " and min(one['accuracy'] for one in results.values()) > 0.9"
    ),
    "5-collectives": "np.array_equal(first, second) and len(np.unique(first, axis=0)) == 10",
    "6-text": "min(fitted.summary.score, model.history[-1]['val_accuracy']) > 0.9",
    "7-recommender": "{tags[0] for tags in best_for(model, 'user-304').tags} == {'western'}",
    "8-clicks": "auc > 0.8",  # the rule that made the log reaches 0.84
}
SETUP = """
import sys, threading, time
import sparktrain as st
from pyspark.sql import SparkSession
from tests import spies
from tests.problems import classes, mlp
from tests.runtime.fits import frame, trainer

spark = SparkSession.builder.getOrCreate()
df = frame(spark, classes(200))
"""


@pytest.fixture(scope="module")
def kernel():
    from tests.cluster.kernel import started

    with started(ROOT / "notebooks") as kernel:
        kernel.run(
            "import sys\nfrom tests.cluster.sessions import own_session\n"
            "settings = {'spark.executor.memory': '1g', 'spark.sql.shuffle.partitions': '4'}\n"
            "sys.session = own_session('local-cluster[1,3,1024]', settings)\n"
            "sys.session.__enter__()"
        )
        yield kernel
        kernel.run("import sys; sys.session.__exit__(None, None, None)")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_on_the_session_that_is_there(kernel, path):
    kernel.run("%reset -f")
    for cell in json.loads(path.read_text())["cells"]:
        if cell["cell_type"] == "code":
            kernel.run("".join(cell["source"]))
    assert kernel.value("spark.sparkContext.master") == "'local-cluster[1,3,1024]'"
    assert kernel.value(f"bool({OUTCOMES[path.stem]})") == "True"


def html_of(content):
    return content.get("data", {}).get("text/html", "")


def test_the_first_epoch_shows_before_the_fit_ends(kernel, tmp_path):
    kernel.run(SETUP)
    gate = tmp_path / "gate"  # the fit can't pass step 15, in epoch 2, until it exists
    network = f"mlp(spies.WaitsForFile(1, 15, {str(gate)!r}))"
    cell = f"model = trainer({network}).fit(df, epochs=3, batch_size=20)"
    outputs = []
    for kind, content in kernel.outputs(cell):
        outputs.append((kind, content))
        if "epoch 1 " in (shown := html_of(content)) and not gate.exists():
            assert re.search(r'<progress value="1\d" max="30"', shown)
            assert "<polyline" in shown
            gate.touch()
    kinds = [kind for kind, content in outputs if kind != "stream"]
    assert gate.exists()
    assert kinds == ["display_data"] + ["update_display_data"] * (len(kinds) - 1)
    assert "Finished at step 30" in html_of(outputs[-1][1])
    assert "<script" not in html_of(outputs[-1][1])


def test_live_progress_shows_names_as_text(kernel):
    kernel.run(SETUP + "class Odd(st.metrics.Accuracy):\n    name = '<b>odd</b>'")
    (shown,) = kernel.run("model = trainer(metrics=[Odd()]).fit(df)")
    assert "&lt;b&gt;odd&lt;/b&gt;" in shown["text/html"]
    assert "<b>" not in shown["text/html"]


def test_an_interrupt_stops_the_fit_alone_and_leaves_its_model(kernel, tmp_path):
    kernel.run(SETUP)
    gate = tmp_path / "gate"
    kernel.run(
        textwrap.dedent(f"""
        def held(_):
            import os
            open({str(gate)!r} + "-reached", "w").close()
            while not os.path.exists({str(gate)!r}):
                time.sleep(0.1)
            return "finished"
        other, rdd = [], spark.sparkContext.parallelize([0], 1).map(held)
        (thread := threading.Thread(target=lambda: other.extend(rdd.collect()))).start()
        spark.conf.set("spark.sparktrain.snapshotInterval", "100ms")
        """)
    )
    interrupted, errors, last = False, [], ""
    for kind, content in kernel.outputs("trainer().fit(df, epochs=10**6, batch_size=20)"):
        last = html_of(content) or last
        errors += [content["ename"]] if kind == "error" else []
        step = re.search(r'<progress value="(\d+)"', last)
        if step and int(step[1]) > 2000 and not interrupted:
            assert (tmp_path / "gate-reached").exists()
            kernel.interrupt()
            interrupted = True
    assert errors == ["KeyboardInterrupt"]
    assert "Stopped at step" in last
    assert "sys.last_value.model" in last
    assert kernel.value("sys.last_value.model.history[-1]['accuracy'] > 0.9") == "True"
    gate.touch()
    assert kernel.value("thread.join(30); other") == "['finished']"
    # A rank that outlived the interrupt would hold its slot for good, however long this waits.
    kernel.run("spark.conf.set('spark.sparktrain.queueTimeout', '90s')")
    assert kernel.value("st.run(spark, lambda group: group.rank, workers=3)") == "[0, 1, 2]"
