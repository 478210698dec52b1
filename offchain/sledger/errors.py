"""Errors whose message is meant for a person: it says what is wrong, where, and what to do."""

__all__ = ["InputError", "RefusedError", "SledgerError", "UnreachableError"]


class SledgerError(Exception):
    """Something could not be done or checked. It never means that a record is invalid."""


class InputError(SledgerError):
    """A file, an option or a message is wrong."""


class UnreachableError(SledgerError):
    """A device, a server or a file did not give a usable answer."""


class RefusedError(SledgerError):
    """A contract refused a call."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason
