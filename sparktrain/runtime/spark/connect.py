"""Asking a Spark Connect server things without a task slot, since the ring may hold them all."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def runs_python_on_server(spark: SparkSession) -> bool:
    """Table functions have had an `analyze` method since Spark 4, as sessions have had progress."""
    return hasattr(spark, "registerProgressHandler")


def call_on_server(spark: SparkSession, function: Callable[[], Any]) -> Any:
    """Run `function` on the machine of Spark's driver, and return its result, which must be JSON.

    Spark runs a table function's `analyze` there, in a Python worker, to learn the table's schema.
    """
    from pyspark.sql.functions import udtf

    class Call:  # it travels by value
        @staticmethod
        def analyze() -> Any:
            from pyspark.sql.types import StructType
            from pyspark.sql.udtf import AnalyzeResult

            result = {"json": json.dumps(function())}
            return AnalyzeResult(StructType().add("result", "string", metadata=result))

        def eval(self) -> None:
            """Spark asks for this method, but only the schema is ever read."""

    table: Any = udtf(Call, useArrow=False)
    # Calling it would ask for the thread's active session, which may be another, or none.
    plan = table._build_common_inline_user_defined_table_function()
    frame = type(spark.range(0))(plan, spark)
    return json.loads(frame.schema["result"].metadata["json"])


def default_parallelism(spark: SparkSession) -> int | None:
    """A session has no call for it, but the plan of a range shows it."""
    plan = spark.sql("EXPLAIN SELECT * FROM range(1)").collect()[0][0]
    return int(found[1]) if (found := re.search(r"splits=(\d+)", plan)) else None
