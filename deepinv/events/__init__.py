"""A running job's events, and the observers that watch them without shaping the result."""
