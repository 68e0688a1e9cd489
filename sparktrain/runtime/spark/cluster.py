"""Going away."""

from sparktrain.runtime.spark.runtime import SparkRuntime as Cluster

__all__ = ["Cluster"]
