"""What every method needs: random keys, precision, callbacks, state and module utilities."""
