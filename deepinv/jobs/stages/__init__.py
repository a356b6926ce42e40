"""The stages of a job. The one called ``name`` is the class ``Name`` in ``name.py``."""
