"""What a fit does with `spark.task.cpus`. As a script, it reports on a session with 2 of them."""

import json
import os
import sys
from pathlib import Path

import sparktrain as st
from tests.problems import classes, mlp
from tests.runtime.fits import frame, trainer
from tests.spies import CountsThreads, blas_thread_count


def threads_in_reused_workers(spark, folder):
    """The BLAS threads that a layer saw in workers which an earlier job left with five."""

    def spoil(batches):
        import pyarrow as pa
        from threadpoolctl import threadpool_limits

        list(batches)
        threadpool_limits(5)
        yield pa.record_batch([[os.getpid()], [blas_thread_count()]], ["pid", "n"])

    spoiled = dict(spark.range(8, numPartitions=8).mapInArrow(spoil, "pid long, n long").collect())
    assert set(spoiled.values()) == {5}
    df = frame(spark, classes(40))
    model = trainer(mlp(CountsThreads(folder))).fit(df, verbose=False)
    model.evaluate(df)
    seen = [tuple(map(int, path.name.split("-"))) for path in Path(folder).iterdir()]
    assert any(pid in spoiled for pid, _ in seen), "no worker was reused"
    return sorted({threads for _, threads in seen})


def main(folder):
    from pyspark.sql import SparkSession

    spark = (
        SparkSession.builder.master("local[4]")
        .config("spark.task.cpus", "2")
        .config("spark.ui.enabled", "false")
        .getOrCreate()
    )
    report = {"threads": threads_in_reused_workers(spark, folder)}
    try:
        trainer(workers=4).fit(frame(spark, classes(40)))
    except st.ConfigurationError as error:
        report["refusal"] = str(error)
    print(json.dumps(report))
    spark.stop()


if __name__ == "__main__":
    main(sys.argv[1])
