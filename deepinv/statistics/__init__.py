"""Per-channel moments of a model's features, and their distance from a target."""
