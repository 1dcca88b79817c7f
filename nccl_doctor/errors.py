"""Errors that are the user's to mend. The command line prints them as one line."""


class DoctorError(Exception):
    """Bad input, or a machine that cannot do what was asked."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status
