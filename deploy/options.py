"""Options that several commands take, and what `--output` means."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from fewfed.common.errors import InputError

Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe's key.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Encoding = Annotated[str, Option(help="Of the input, if it is a text file.")]
Output = Annotated[Path | None, Option(metavar="FILE", help="Default: standard output.")]
Level = Annotated[int | None, Option(metavar="N", help="Of a run with levels. Default: the deepest.")]
Authority = Annotated[
    Path | None,
    Option(
        "--root-certificates",
        exists=True,
        dir_okay=False,
        resolve_path=True,
        help="Of the authority that signed the SuperLink's certificate.",
    ),
]
Rows = Annotated[str, Option("--input", metavar="FILE", help="The rows to classify.")]
LabelCount = Annotated[int, Option(min=1, max=1000, metavar="N", help="How many rows you will label.")]
PickRule = Annotated[
    Literal["centres", "entropy"], Option(help="Nearest to cluster centres, or the published rule.")
]
OnFleet = Annotated[Path | None, Option("--fleet", metavar="FLEET", help="A fleet's folder.")]


def check_output(output: Path | None, source: str | None = None, *, labels: bool = False) -> None:
    if labels and output and output.exists():
        raise InputError(f"{output} exists, and may hold labels that you have filled in. Name another file.")
    if output and source and output.resolve() == Path(source).resolve():
        raise InputError(f"--output would overwrite the input {source}. Name another file.")
    if output and (output.is_dir() or not os.access(output.parent, os.W_OK) or not output.parent.is_dir()):
        raise InputError(
            f"Cannot write {output}. Give --output a file in a folder that this user can write to."
        )


def write_output(text: str, output: Path | None, encoding: str = "utf-8") -> None:
    try:
        content = text.encode(encoding)
    except (LookupError, UnicodeError):
        raise InputError(f"These rows cannot be written as {encoding}. Leave --encoding out.") from None
    if output:
        output.write_bytes(content)
    else:
        sys.stdout.buffer.write(content)
