"""What watches a job without shaping its result: progress, metrics and sanity checks."""
