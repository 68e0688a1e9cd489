"""What makes a fit this fit and no other, so that it resumes only from its own checkpoints."""
