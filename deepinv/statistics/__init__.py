"""Per-channel moments of BatchNorm inputs, and their distance from a target."""
