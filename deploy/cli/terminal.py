"""Output that any terminal takes: every character, and plain help."""

import codecs
import io
import json
import os
import shutil
import sys
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import typer
import typer.core
from typer.utils import get_params_from_function


def say(text: str) -> None:
    """Beside the result, on standard error."""
    print(text, file=sys.stderr, flush=True)


def json_text(result: object) -> str:
    return json.dumps(result, indent=2, default=_plain)


def _plain(record: Any) -> Any:
    """A dataclass, or a pydantic model, which this module need not import."""
    return asdict(record) if is_dataclass(record) and not isinstance(record, type) else record.model_dump()


def program() -> str:
    """This command, as the user can type it again."""
    by_name = shutil.which("fewfed"), str(Path(__file__).with_name("__main__.py"))
    return "fewfed" if sys.argv[0] in by_name else sys.argv[0]


def accept_any_character() -> None:
    """An ASCII locale can name no accented file or column, so the command starts again in UTF-8 mode."""
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})
    if isinstance(sys.stdout, io.TextIOWrapper) and codecs.lookup(sys.stdout.encoding).name != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does


def command_of(app: typer.Typer) -> Any:
    """Flower needs a typer that escapes brackets for rich even in plain help, and predates click 8.5."""
    typer.core.HAS_RICH = False
    return _with_help(typer.main.get_command(app))


def _with_help(command: Any) -> Any:
    """That click discards the help which typer gives an argument, and would list it a second time."""
    for each in getattr(command, "commands", {}).values():
        _with_help(each)
    declared = get_params_from_function(command.callback) if command.callback else {}
    for parameter in command.params:
        if isinstance(parameter, typer.core.TyperArgument):
            parameter.help = getattr(declared[str(parameter.name)].default, "help", None)
    command.format_arguments = lambda *_: None
    return command
