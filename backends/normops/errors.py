"""The errors that are about a backend. Bad arguments raise ValueError or TypeError."""


class UnknownBackendError(ValueError):
    """No backend has the requested name."""


class UnavailableError(RuntimeError):
    """The backend cannot run on this machine."""


class UnsupportedError(ValueError):
    """The backend runs here, but does not take this call."""


class OutOfBoundsError(RuntimeError):
    """A kernel has read or written outside one of its arrays."""


class BuildError(RuntimeError):
    """A kernel does not compile, or its class cannot be used. The message says all there is."""


class UnknownParameterError(ValueError):
    """A backend was given a tuning parameter that it does not take."""


class NoMemoryBehindError(UnsupportedError, RuntimeError):
    """A tensor's storage is too small for its shape. torch calls that a RuntimeError."""

    def __init__(self, name: str = "an operand") -> None:
        super().__init__(name)

    def __str__(self) -> str:
        return f"{self.args[0]} has no memory of its own, or too little: was its storage resized?"
