"""The labelling page in a terminal, for a file or for a device."""

import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fewfed.common.errors import InputError
from fewfed.common.wording import counted
from fewfed.deploy.cli.terminal import program, say

if TYPE_CHECKING:
    from fewfed.deploy.labelling.rows import Rows

Port = Annotated[
    int,
    Option(min=0, max=65535, metavar="N", help="The page's port. Default: a free one.", show_default=False),
]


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
