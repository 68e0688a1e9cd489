"""The training state, and how far a fit has come. Internal."""
