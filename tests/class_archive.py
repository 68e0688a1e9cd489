"""`python -m tests.class_archive` stores the classes that a fit loads into Spark's JVM, parsed.

The suites start dozens of JVMs, and each would read them all from the jars again. One whose Java
or class path is another passes over the archive.
"""

import os

from tests.conftest import CLASS_ARCHIVE, PLAIN_JVM


def main():
    draft = CLASS_ARCHIVE.with_suffix(".draft")
    draft.parent.mkdir(exist_ok=True)
    os.environ["SPARK_SUBMIT_OPTS"] = f"{PLAIN_JVM} -Xlog:disable -XX:ArchiveClassesAtExit={draft}"
    from pyspark.sql import SparkSession

    from sparktrain.ml import NeuralClassifier

    quiet = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    spark = SparkSession.builder.master("local[2]").config(map=quiet).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    rows = spark.range(120).selectExpr("id / 120 AS x", "string(id % 2) AS label")
    options = {"hiddenLayers": [2], "members": 1, "epochs": 1, "numWorkers": 2, "verbose": False}
    NeuralClassifier(featuresCols=["x"], **options).fit(rows).transform(rows).collect()
    jvm = spark.sparkContext._gateway.proc
    spark.stop()
    jvm.stdin.close()  # which ends it
    jvm.wait(600)
    draft.replace(CLASS_ARCHIVE)  # a JVM may be reading the last one


if __name__ == "__main__":
    main()
