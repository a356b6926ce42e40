"""Open checkpoints, and fit their tensors to a network."""
