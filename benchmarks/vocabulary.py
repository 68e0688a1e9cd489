"""What ten million ids cost the driver: `python -m benchmarks.vocabulary`.

It runs on two real executors, so that the driver's JVM is only the driver, and all have Spark's
default heap. The peer is the count that any vocabulary needs, with nothing collected.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyspark

import sparktrain as st
from benchmarks import harness
from sparktrain import nn, optim


def measure(spark: pyspark.sql.SparkSession, ids: int, folder: str) -> list[list[str]]:
    jvm = spark.sparkContext._jvm.ProcessHandle.current().pid()
    processes, rows = [Path("/proc/self"), Path(f"/proc/{jvm}")], []

    @contextlib.contextmanager
    def measured(what: str) -> Iterator[None]:
        for process in processes:
            (process / "clear_refs").write_text("5")  # Linux then forgets the peak so far
        began = time.perf_counter()
        yield
        peaks = (re.findall(r"VmHWM:\s*(\d+)", (x / "status").read_text())[0] for x in processes)
        seconds = f"{time.perf_counter() - began:.1f}"
        rows.append([what, seconds, *(f"{int(peak) / 1024:.0f}" for peak in peaks)])
        print(*rows[-1], file=sys.stderr, flush=True)

    df = spark.range(ids).selectExpr("concat('user-', hex(xxhash64(id))) AS user", "1.0D AS label")
    with measured("Spark's own `groupBy().count()`"):
        df.groupBy("user").count().write.format("noop").mode("overwrite").save()
    with measured("`Vocabulary.fit`"):
        users = st.Vocabulary.fit(df, "user", dropout=0)
    assert len(users) == ids + 2
    some = df.sample(0.02, seed=0)
    trainer = st.Trainer(
        nn.Embedding(len(users), 1, std=0), loss=nn.MSELoss(), optimizer=optim.SGD(512)
    )
    with measured("A fit on 2% of the rows"):
        model = trainer.fit(some, features=users, batch_size=1024, verbose=False)
    with measured("`save`"):
        model.save(f"{folder}/model")
    del model, users
    with measured("`st.load`"):
        model = st.load(f"{folder}/model")
    with measured("`transform` of those rows"):
        trained = model.transform(some).where("prediction[0] > 0.9").count()
    assert trained == some.count()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=10_000_000)
    ids, home = parser.parse_args().ids, Path(pyspark.__file__).parent
    os.environ.update(SPARK_HOME=str(home), SPARK_SCALA_VERSION="2.13")
    with (
        harness.session("local-cluster[2,1,1024]", "1g") as spark,
        tempfile.TemporaryDirectory() as folder,
    ):
        logs = home / "work" / spark.sparkContext.applicationId
        rows = measure(spark, ids, folder)
    shutil.rmtree(logs, ignore_errors=True)
    harness.print_table(["", "seconds", "peak MiB of Python", "peak MiB of the JVM"], rows)


if __name__ == "__main__":
    main()
