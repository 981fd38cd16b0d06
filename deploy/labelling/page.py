"""The page's routes. Its script is common/static/label.js."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

from fastapi import Body, FastAPI

from fewfed.common.errors import InputError
from fewfed.common.web import page_app, serving
from fewfed.deploy.labelling.labels import Origin
from fewfed.deploy.labelling.rows import Step
from fewfed.deploy.labelling.session import Session
from fewfed.deploy.labelling.views import Json, Views

Text = Annotated[str, Body(embed=True)]
Number = Annotated[int, Body(embed=True)]
Label = Annotated[str | None, Body()]
_FILES = ["label.css", "label-rows.js", "label.js"]


@contextmanager
def labelling(session: Session, port: int, program: str) -> Iterator[str]:
    """Gives the page's URL. `program` starts the commands that it ends with."""
    with serving(label_app(session, program), port) as url, session.learning():
        yield url


def label_app(session: Session, program: str) -> FastAPI:
    app, views = page_app("label.html", files=_FILES, name=session.rows.name), Views(session)

    def changed(change: int) -> Json:
        return {"change": change, "status": views.status()}

    def opened(key: int, origin: Origin) -> Json:
        if not (row := session.rows.get([key]).get(key)):
            raise InputError("That row is no longer in the data, or cannot be read.")
        return {"row": views.row(key, row, origin), "status": views.status()}

    @app.get("/api/status")
    def status(key: int | None = None) -> Json:
        session.refresh()
        return {"status": views.status(), "guesses": [] if key is None else session.guesses(key)}

    @app.post("/api/next")
    def next_row(tab: Text) -> Json:
        session.refresh()
        status = views.status()  # first, or rows that have just become ready would seem to be used up
        found = session.next_row(tab)
        return {"row": found and views.row(*found), "status": status}

    @app.get("/api/row")
    def row(key: int) -> Json:
        session.refresh()
        return opened(key, "chosen")

    @app.get("/api/groups")
    def groups() -> list[Json]:
        return views.groups()

    @app.get("/api/rows")
    def rows(which: Literal["labelled", "doubtful", "skipped", "search"], query: str = "") -> Json:
        return views.listing(which, query)

    @app.post("/api/label")
    def label(
        key: Number,
        label: Label = None,
        origin: Annotated[Literal["chosen", "random"], Body()] = "chosen",
        was: Label = None,
        new: Annotated[bool, Body()] = False,
    ) -> Json:
        return changed(session.label(key, label, origin, was, new))

    @app.post("/api/add")
    def add(name: Text) -> Json:
        return changed(session.add_class(name))

    @app.post("/api/rename")
    def rename(name: Text, to: Text) -> Json:
        return changed(session.rename(name, to))

    @app.post("/api/remove")
    def remove(name: Text) -> Json:
        return changed(session.remove_class(name))

    @app.post("/api/undo")
    def undo(change: Number) -> Json:
        if found := session.undo(change):
            return opened(found[0], "random" if found[1] == "random" else "chosen")
        return {"status": views.status()}

    @app.post("/api/finish")
    def finish() -> list[Step]:
        return session.finish(program)

    return app
