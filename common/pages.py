"""Pages made from the templates beside this file. Users' text in them stays text."""

import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&|#~!]", r"\\\g<0>", " ".join(text.split()))


_ENVIRONMENT = Environment(
    loader=PackageLoader("fewfed.common"),
    autoescape=select_autoescape(["html"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters["markdown_text"] = _markdown_text


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)
