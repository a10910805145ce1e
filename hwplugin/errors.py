"""Errors that tell the user what went wrong and what to do about it."""


class HwpluginError(Exception):
    """A refusal with its cause and its remedy."""

    def __init__(self, cause: str, remedy: str) -> None:
        # Both go to Exception so that the error survives pickling between processes.
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


class BadInputError(HwpluginError):
    """A setting, flag or file holds a value that is not allowed."""


class UnsupportedError(HwpluginError):
    """The request is well formed, but this backend cannot carry it out."""


class InstallationError(HwpluginError):
    """A driver, library or package is missing, broken or of the wrong version."""


class CommunicationError(HwpluginError):
    """Ranks cannot reach each other, or do not agree."""
