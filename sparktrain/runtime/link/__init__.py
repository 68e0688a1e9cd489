"""The link between a task and the driver."""
