"""What the server is told of a device's failure."""

from fewfed.common.errors import DamagedError, InputError


class RefusalError(InputError):
    """Written for the server, so it holds no path of the device's and nothing from its data."""


def reason_for_server(error: Exception) -> str:
    """Any other error's text might hold either, and stays in the device's log."""
    if isinstance(error, RefusalError):
        return str(error)
    if isinstance(error, DamagedError):
        return "one of its stored files is damaged; `fewfed doctor` on it says which"
    return f"{type(error).__name__}; see the device's log"
