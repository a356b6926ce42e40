"""What a model's output means. Each kind of output is one class."""
