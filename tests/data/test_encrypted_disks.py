"""With spark.io.encryption.enabled, no file of a worker's shows a row."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

import sparktrain as st
from sparktrain import nn, optim
from sparktrain.runtime.spark import runtime
from tests.problems import bits

SECRET = np.float32(0.12345).tobytes() * 16


class Searches(nn.Module):
    """Notes whether the nameless files that its process has open show the rows."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def forward(self, x):
        for path in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                name = str(path.readlink())
                if (
                    name.endswith("(deleted)")
                    and "memfd" not in name
                    and (data := path.read_bytes())
                ):
                    (self.folder / ("readable" if SECRET in data else "unreadable")).touch()
        return x

    def backward(self, gradient):
        return gradient


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux")
@pytest.mark.slow
def test_rows_that_spill_are_unreadable_and_train_alike(spark, configured, tmp_path, strategy):
    df = spark.range(12_000, numPartitions=2).selectExpr(
        "concat(array(float(id / 1e4)), array_repeat(float(0.12345), 63)) AS features",
        "id / 1e4 AS label",
    )

    def fit(is_on):
        (folder := tmp_path / is_on).mkdir()
        network = nn.Sequential(Searches(folder), nn.Linear(64, 1))
        trainer = st.Trainer(
            network, loss=nn.MSELoss(), optimizer=optim.SGD(0.01), strategy=strategy(workers=1)
        )
        # Only our own view of the setting changes, so the shared session will do.
        conf = runtime.conf_in_force(spark) | {"spark.io.encryption.enabled": is_on}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runtime, "conf_in_force", lambda _: conf)
            model = trainer.fit(df, batch_size=6000, verbose=False)
        return bits(model.weights), {path.name for path in folder.iterdir()}

    with configured(memory="1m"):
        (weights, seen), (plain_weights, plain_seen) = fit("true"), fit("false")
    assert "readable" in plain_seen
    assert seen == {"unreadable"}
    assert weights == plain_weights
