"""The stages that compressions share. The one called ``name`` is ``Name`` in ``name.py``."""
