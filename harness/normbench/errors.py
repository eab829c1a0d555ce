"""The error that the command line reports with exit status 2."""


class UsageError(ValueError):
    """Bad usage or input. The message names the cause."""
