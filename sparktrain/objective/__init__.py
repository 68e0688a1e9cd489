"""Losses as totals and counts, and gathering a whole batch. Internal."""
