"""Rewrite commands.md from the command line's own help: `python docs/write_commands.py`. A test checks it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fewfed.deploy.cli.main import app
from fewfed.deploy.cli.terminal import command_of

PAGE = Path(__file__).with_name("commands.md")
FIRST = "## fewfed "


def commands(group: Any, words: str = "fewfed") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{words} {name}")
        else:
            yield f"{words} {name}", command


def spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return (parameter.metavar or parameter.name.upper()).strip("[]") + "..." * (parameter.nargs == -1)
    flags = " / ".join(parameter.opts + parameter.secondary_opts)
    if parameter.is_flag:
        return flags
    choices = "|".join(getattr(parameter.type, "choices", ()))
    return f"{flags} {parameter.metavar or choices or parameter.opts[0].strip('-').upper()}"


def row(parameter: Any) -> str:
    meaning = parameter.help + " It may be repeated." * parameter.multiple
    if parameter.default and "Default" not in meaning:
        meaning += f" Default: `{parameter.default}`."
    return "| `{}` | {} |".format(spelling(parameter).replace("|", "\\|"), meaning)


def section(words: str, command: Any) -> str:
    usage = [
        spelling(each) if each.required else f"[{spelling(each)}]"
        for each in command.params
        if each.required or each.param_type_name == "argument"
    ]
    usage += ["[OPTIONS]"] * (len(usage) < len(command.params))
    table = "\n".join(["| Argument or option | Meaning |", "|---|---|", *map(row, command.params)])
    return f"## {words}\n\n{command.help}\n\n```text\n{' '.join([words, *usage])}\n```\n\n{table}\n"


def sections() -> str:
    return "\n".join(section(*each) for each in commands(command_of(app)))


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(FIRST)[0] + sections())
