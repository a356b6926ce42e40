"""What a finished job shows: ``summary.json``, ``report.html`` and their charts."""
