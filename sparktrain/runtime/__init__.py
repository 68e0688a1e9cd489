"""Where work runs: on Spark, or on this machine alone. Internal."""
