"""Losses in torch, as terms of an objective. Internal."""
