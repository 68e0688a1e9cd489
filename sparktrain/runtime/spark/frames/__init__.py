"""Reading and writing Spark's DataFrames."""
