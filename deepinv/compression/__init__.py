"""Knowledge distillation, structured pruning and quantization, and the images that they use."""
