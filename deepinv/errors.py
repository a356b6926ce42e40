"""The one exception that the command line shows without a traceback."""


class JobError(Exception):
    """A fault that the user can mend. The message names its cause."""
