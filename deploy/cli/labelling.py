"""`fewfed label`, and what it shares with `fewfed device label`."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fewfed.common.errors import InputError
from fewfed.common.wording import counted
from fewfed.deploy.cli.options import Encoding
from fewfed.deploy.cli.terminal import program, say

if TYPE_CHECKING:
    from fewfed.deploy.labelling.rows import Rows

Port = Annotated[int, Option(min=0, max=65535, metavar="N", help="Default: a free one.", show_default=False)]


def label(
    data: Annotated[str, Argument(help="A data file or folder. It is never changed.")],
    classes: Annotated[
        str | None, Option(metavar="A,B,...", help="To start with. You can make them as you go.")
    ] = None,
    port: Port = 0,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where the labels go. Default: DATA.labels.")
    ] = None,
    column: Annotated[
        str | None, Option("--label", metavar="COLUMN", help="Of any labels that it has already.")
    ] = None,
    inputs: Annotated[
        str | None, Option(metavar="A,B,...", help="The columns to read. Default: by their roles.")
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="Default: the one that init takes.")] = None,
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


def serve_page(rows: "Rows", port: int) -> None:
    """Until it is interrupted. Only the URL goes to standard output."""
    from fewfed.deploy.labelling.page import labelling
    from fewfed.deploy.labelling.session import Session

    session = Session(rows)
    with suppress(KeyboardInterrupt), labelling(session, port, program()) as url:
        for note in rows.notes:
            say(note)
        say(f"Open this address to label {counted(len(rows.keys), 'row')}. Stop with Ctrl-C at any time.")
        print(url, flush=True)
        threading.Event().wait()
    with suppress(InputError):  # with too few classes, there is nothing to train yet
        say(f"\n{counted(len(session.refresh().given), 'row')} labelled.")
        for step in session.finish(program()):
            say(f"{step.text}\n  {step.command}")
