"""Small helpers that all layers use. Internal."""
