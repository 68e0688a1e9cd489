"""The one pass over the user's DataFrames, and the copy of their rows that it leaves."""
