"""From checked rows to the shards of workers, and the batches of steps."""
