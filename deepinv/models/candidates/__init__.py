"""A model that another tool made from the original, run in its own runtime."""
