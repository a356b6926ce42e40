"""Real images, which score a result and never shape it."""
