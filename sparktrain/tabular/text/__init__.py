"""Parsing numbers and dates as people write them, with only numpy and pyarrow."""
