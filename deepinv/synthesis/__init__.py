"""Make images that a trained model takes for its training data."""
