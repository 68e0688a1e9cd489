"""From Arrow batches to shards and mini-batches. Internal."""
