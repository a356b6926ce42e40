"""One module for each task. The task called ``name`` is the class ``Name`` in ``name.py``."""
