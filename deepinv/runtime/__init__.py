"""Modules, random draws, precision and the process-wide state of PyTorch."""
