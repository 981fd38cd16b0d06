"""Rewrite the tables of recipes.md from the schema: `python docs/write_recipes.py`. A test checks them."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import AfterValidator, BaseModel

from fewfed.common.recipe.reading import section_in
from fewfed.common.recipe.schema import Recipe
from fewfed.common.rules import built_in

PAGE = Path(__file__).with_name("recipes.md")
HEADER = "| Key | Default | Meaning |"


def tables(section: type[BaseModel] = Recipe, prefix: str = "") -> str:
    rows, subsections = [HEADER, "|---|---|---|"], []
    for name, field in section.model_fields.items():
        kind = field.annotation
        if inner := section_in(kind):
            about = f"{field.description}\n\n" if field.description else ""
            subsections.append(f"\n## [{prefix}{name}]\n\n{about}{tables(inner, f'{prefix}{name}.')}")
            continue
        unset = field.is_required() or field.default in (None, "", [], {})
        literals = [each for each in (kind, *get_args(kind)) if get_origin(each) is Literal]
        choices = [f"`{choice}`" for each in literals for choice in get_args(each)]
        choices += [
            f"`{name}`"
            for each in field.metadata
            if isinstance(each, AfterValidator)
            for name in built_in(*each.func.args)
        ]
        meaning = " ".join(str(field.description).split())
        if len(choices) > 1:
            meaning += f" The choices are {', '.join(choices[:-1])} and {choices[-1]}."
        rows.append(f"| `{prefix}{name}` | {'' if unset else f'`{json.dumps(field.default)}`'} | {meaning} |")
    return "\n".join(rows) + "\n" + "".join(subsections)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADER)[0] + tables())
