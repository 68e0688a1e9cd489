"""Predicting for records, batches and DataFrames. Internal."""
