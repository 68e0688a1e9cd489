"""What ten million ids cost the driver: `python -m benchmarks.vocabulary`.

It runs on two real executors, so that the driver's JVM is only the driver, and all have Spark's
default heap. The peer is the count that any vocabulary needs, with nothing collected.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyspark

import sparktrain as st
from benchmarks import harness
from sparktrain import nn, optim

GC_LOG = "gc.log"


def heap_sizes(log: Path) -> list[int]:
    """The MiB in use after each collection. The JVM's own size says little: garbage fills it."""
    return [int(size) for size in re.findall(r"->(\d+)M", log.read_text())]


def measure(spark: pyspark.sql.SparkSession, ids: int, folder: Path) -> list[list[str]]:
    rows, process = [], Path("/proc/self")

    @contextlib.contextmanager
    def measured(what: str) -> Iterator[None]:
        spark.sparkContext._jvm.System.gc()
        (process / "clear_refs").write_text("5")  # Linux then forgets the peak so far
        first, began = len(heap_sizes(folder / GC_LOG)) - 1, time.perf_counter()
        yield
        seconds, heap = time.perf_counter() - began, max(heap_sizes(folder / GC_LOG)[first:])
        (python,) = re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())
        rows.append([what, f"{seconds:.1f}", f"{int(python) / 1024:.0f}", str(heap)])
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
        model.save(folder / "model")
    del model, users
    with measured("`st.load`"):
        model = st.load(folder / "model")
    with measured("`transform` of those rows"):
        trained = model.transform(some).where("prediction[0] > 0.9").count()
    assert trained == some.count()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=10_000_000)
    ids = parser.parse_args().ids
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in ("bin", "jars", "python"):  # executors work in a folder of Spark's home
            (folder / part).symlink_to(Path(pyspark.__file__).with_name(part))
        os.environ.update(SPARK_HOME=name, SPARK_SCALA_VERSION="2.13")
        settings = {"spark.driver.extraJavaOptions": f"-Xlog:gc:file={folder / GC_LOG}"}
        with harness.session("local-cluster[2,1,1024]", "1g", settings) as spark:
            rows = measure(spark, ids, folder)
    harness.print_table(["", "seconds", "Python, MiB", "the JVM's heap, MiB"], rows)


if __name__ == "__main__":
    main()
