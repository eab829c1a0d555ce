"""The errors that are about a backend. Bad arguments raise ValueError or TypeError."""


class UnknownBackendError(ValueError):
    """No backend has the requested name."""


class UnavailableError(RuntimeError):
    """The backend cannot run on this machine."""


class UnsupportedError(ValueError):
    """The backend runs here, but does not take this call."""


class NoMemoryBehindError(UnsupportedError):
    """Compiled code raises this, and cannot pass a message."""

    def __str__(self) -> str:
        return "an operand has no memory of its own, as a freed or functionalized tensor has none"
