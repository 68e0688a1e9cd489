"""The passes over a table that sample it and fit its columns, on Spark and in memory."""
