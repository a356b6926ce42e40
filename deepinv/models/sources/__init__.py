"""Where a network comes from, and what its source knows of its inputs and classes."""
