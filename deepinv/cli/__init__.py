"""The command line: Hydra's entry point, and the translation of its errors."""
