"""The runtime that needs no Spark: this process, and child processes for several tasks."""
