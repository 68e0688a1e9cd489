"""What a worker does: the Cache, the step, snapshots and the course of a fit. Internal."""
