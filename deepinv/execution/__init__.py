"""Where a computation runs, in which number format and with which random numbers."""
