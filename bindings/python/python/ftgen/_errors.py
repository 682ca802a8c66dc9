class Error(RuntimeError):
    """ftgen refused or failed. The message names the cause."""


class InputError(Error, ValueError):
    """An argument or an option is wrong."""
