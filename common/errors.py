"""The ways in which a command or a device fails, and help in wording them."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A recipe, file or argument is wrong. The message names the cause and the remedy. Exit status 2."""


class DamagedError(InputError):
    """A file that fewfed stored cannot be trusted. The message names it."""


class RunError(RuntimeError):
    """A run started and could not finish. Exit status 1."""


class PodError(RunError):
    """A run has stopped for want of some devices, and could go on if the others were dealt into new pods."""

    # Only its text reaches the launcher from a ServerApp.
    OPENING = "The run has stopped, since masked devices count only in whole pods"


def listed(names: Iterable[object], most: int = 12) -> str:
    quoted = [repr(str(name)[:60]) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    by_spelling = {name.casefold(): name for name in known}
    if nearest := difflib.get_close_matches(wrong.casefold(), by_spelling, n=1):
        return f"Did you mean {by_spelling[nearest[0]]!r}?"
    return f"Use one of {listed(by_spelling.values(), most=24)}."


class RefusalError(InputError):
    """Written for the server, so it holds no path of the device's and nothing from its data."""


def reason_for_server(error: Exception) -> str:
    """Any other error's text might hold either, and stays in the device's log."""
    if isinstance(error, RefusalError):
        return str(error)
    if isinstance(error, DamagedError):
        return "one of its stored files is damaged; `fewfed doctor` on it says which"
    return f"{type(error).__name__}; see the device's log"
