"""The errors that are about a backend. Bad arguments raise ValueError or TypeError."""


class UnknownBackendError(ValueError):
    """No backend has the requested name."""


class UnavailableError(RuntimeError):
    """The backend cannot run on this machine."""


class UnsupportedError(ValueError):
    """The backend runs here, but does not take this call."""
