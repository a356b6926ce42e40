"""Draw, read, view and write 2-D images."""
