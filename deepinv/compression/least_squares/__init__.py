"""Least squares for one convolution or linear layer, which pruning and quantization share."""
