"""Accuracy, fidelity and cost of models, and the quality of images."""
