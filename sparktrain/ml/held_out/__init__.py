"""Which rows a fit holds out, what its model records of that, and learning from them at last."""
