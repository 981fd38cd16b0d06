"""`fewfed label`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fewfed.deploy.cli.options import Encoding
from fewfed.deploy.cli.page import Port, serve_page
from fewfed.deploy.cli.terminal import say

LabelColumn = Annotated[
    str | None, Option("--label", metavar="COLUMN", help="The column of any labels that it has already.")
]
InputColumns = Annotated[
    str | None, Option(metavar="A,B,...", help="The columns to read. Default: by their roles.")
]


def label(
    data: Annotated[str, Argument(help="A data file or folder. It is never changed.")],
    classes: Annotated[
        str | None, Option(metavar="A,B,...", help="Classes to start with. You can add more as you go.")
    ] = None,
    port: Port = 0,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where the labels go. Default: DATA.labels.")
    ] = None,
    column: LabelColumn = None,
    inputs: InputColumns = None,
    model: Annotated[str | None, Option(metavar="NAME", help="The model to use. Default: init's.")] = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Label rows in a local page, the most useful first. It prints the page's address."""
    from fewfed.deploy.labelling.file import FileRows
    from fewfed.deploy.workflows.init import names_in

    rows = FileRows(
        data, out, encoding, label=column, inputs=names_in(inputs), classes=names_in(classes), model=model
    )
    say(f"The labels go in {rows.folder}.")
    serve_page(rows, port)
