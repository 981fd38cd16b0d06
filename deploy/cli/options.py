"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Run = Annotated[Path, Argument(help="A run folder.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe's key.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Encoding = Annotated[str, Option(help="The input's encoding, if it is a text file.")]
Output = Annotated[Path | None, Option(metavar="FILE", help="The file to write. Default: standard output.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace --output, whatever it holds.")]
Level = Annotated[
    int | None, Option(metavar="N", help="Which depth, in a run with levels. Default: the deepest.")
]
Authority = Annotated[
    Path | None,
    Option(
        "--root-certificates",
        metavar="FILE",
        exists=True,
        dir_okay=False,
        resolve_path=True,
        help="The certificate of the authority that signed the SuperLink's.",
    ),
]
Rows = Annotated[str, Option("--input", metavar="FILE", help="The rows to classify.")]
Top = Annotated[int, Option(min=1, metavar="N", help="Show the N likeliest classes.")]
LabelCount = Annotated[int, Option(min=1, max=1000, metavar="N", help="How many rows you will label.")]
PickRule = Annotated[
    Literal["centres", "entropy"], Option(help="Pick by cluster centres, or by the published rule.")
]
OnFleet = Annotated[Path | None, Option("--fleet", metavar="FLEET", help="A fleet's folder.")]
