"""The data-parallel training loop of students and teachers."""
