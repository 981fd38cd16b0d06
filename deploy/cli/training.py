"""The commands that write, price and run a recipe."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fewfed.common.errors import InputError, PodError, RunError
from fewfed.common.wording import table_text
from fewfed.deploy.cli.fleet import opened
from fewfed.deploy.cli.labelling import InputColumns
from fewfed.deploy.cli.options import AsJson, Authority, Encoding, OnFleet, Overrides
from fewfed.deploy.cli.terminal import json_text, program, say

if TYPE_CHECKING:
    from fewfed.deploy.workflows.plan import Plan

_WAIT_S = 120
_PRESET_GROUPS = {None: "Method", "research": "For research", "baseline": "Baseline"}


def init(
    data: Annotated[
        list[str], Argument(help="Data files, or folders per class. With no labels, see `fewfed label`.")
    ],
    out: Annotated[Path, Option(metavar="RECIPE", help="The recipe to write.")],
    fleet: OnFleet = None,
    label: Annotated[
        str | None,
        Option(metavar="COLUMN", help="The column of labels. Default: the one that looks like it."),
    ] = None,
    size: Annotated[
        str | None, Option(metavar="small|best", help="The text model's size. Default: small.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="A Hub name, a folder or a built-in network.")
    ] = None,
    classes: Annotated[
        str | None, Option(metavar="A,B,...", help="Every class. Default: the labels in the data.")
    ] = None,
    inputs: InputColumns = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Write a commented recipe that fits your data. With --fleet, the data is the server's labels."""
    from fewfed.common.protocol.consent import SMALLEST_POD
    from fewfed.deploy.cli.results import findings_text
    from fewfed.deploy.workflows.init import write_recipe

    if fleet and 0 < sum(not each.revoked for each in opened(fleet).enrolled().values()) < SMALLEST_POD:
        say('Masks need three devices. With fewer, each owner must set allow_clear = ["all"] in owner.toml.')
    found = write_recipe(
        data,
        out,
        label,
        encoding,
        on_fleet=bool(fleet),
        model=model,
        size=size,
        classes=classes,
        inputs=inputs,
    )
    words = [program(), "run", str(out), "--out", "runs/first", *(["--fleet", str(fleet)] if fleet else [])]
    print(f"{findings_text(found)}\nWrote {out}. Next: {shlex.join(words)}")


def run(
    recipe: Annotated[Path, Argument(help="A TOML recipe.")],
    out: Annotated[Path | None, Option(metavar="RUN", help="The run folder to write.")] = None,
    engine: Annotated[
        str | None, Option(help="How to emulate devices: local, inline (one process) or ray. Default: local.")
    ] = None,
    fleet: OnFleet = None,
    overrides: Overrides = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in RUN from its last round.")] = False,
    regroup: Annotated[
        bool, Option("--regroup", help="With --resume, go on without the devices that stopped the run.")
    ] = False,
    earlier: Annotated[
        Path | None, Option("--from", metavar="RUN", help="Start from this run's model and caches.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only estimate each device's time, memory and traffic.")
    ] = False,
    superlink: Annotated[
        int | None, Option(metavar="PORT", min=1, max=65535, help="The control port of your own SuperLink.")
    ] = None,
    authority: Authority = None,
    wait_for: Annotated[
        int | None, Option(min=1, metavar="N", help="Real devices to wait for. Default: all, or 1.")
    ] = None,
    wait: Annotated[
        float, Option(min=0, metavar="SECONDS", help="The longest wait for real devices.")
    ] = _WAIT_S,
    skip_misfits: Annotated[
        bool, Option("--skip-misfits", help="Go on without devices that do not fit.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model."""
    from fewfed.common.flower.control import Control
    from fewfed.common.recipe.reading import read_recipe
    from fewfed.deploy.cli.display import Display, result_text
    from fewfed.deploy.cli.results import estimate_text
    from fewfed.deploy.engines.engine import Engine, engine_named
    from fewfed.deploy.engines.fleet import FleetEngine, SuperLink
    from fewfed.deploy.workflows.estimate import estimate
    from fewfed.deploy.workflows.run import launch, prepared
    from fewfed.server.run.folder import RunFolder
    from fewfed.server.run.job import Joining

    if sum(map(bool, [engine, fleet, superlink])) > 1:
        raise InputError("Give one of --engine, --fleet and --superlink.")
    if (authority and not superlink) or ((wait_for or skip_misfits) and not (fleet or superlink)):
        raise InputError(
            "--wait-for and --skip-misfits need --fleet or --superlink, and --root-certificates the latter."
        )
    if regroup and not (resume and (fleet or superlink)):
        raise InputError("--regroup needs --resume, and --fleet or --superlink.")
    asked = Joining(awaited=wait_for or 0, wait_s=wait, real=True, skip_misfits=skip_misfits, regroup=regroup)
    if fleet:
        where: Engine = FleetEngine(opened(fleet), asked)
    elif superlink:
        where = SuperLink(Control(superlink, authority), asked)
    else:
        where = engine_named(engine or "local")
    settings = read_recipe(recipe, overrides or ())
    if dry_run:
        figures = estimate(prepared(settings, where))
        print(json_text(figures) if as_json else estimate_text(figures))
        return
    if out is None:
        raise InputError("Give --out, the run folder to write.")
    try:
        summary = launch(settings, out, where, resume=resume, observer=Display(), earlier=earlier)
    except (RunError, KeyboardInterrupt) as error:
        folder = RunFolder(out)
        if not folder.checkpoint.exists():
            raise
        options = {
            "engine": engine,
            "fleet": fleet,
            "superlink": superlink,
            "root-certificates": authority,
            "wait-for": wait_for,
            "wait": f"{wait:g}" if wait != _WAIT_S else None,
        }
        words = [word for name, value in options.items() if value for word in (f"--{name}", str(value))]
        words += ["--skip-misfits"] * skip_misfits
        again = shlex.join([program(), "run", str(folder.recipe), "--out", str(out), *words, "--resume"])
        without = "\nOr go on without them, which shows the server their share of the sums so far:"
        raise RunError(
            f"{error if isinstance(error, RunError) else 'Interrupted.'}\n"
            f"The model so far is in {folder.model}, and the logs in {folder.logs}. To continue:\n  {again}"
            + f"{without}\n  {again} --regroup"
            * isinstance(error, PodError)
        ) from None
    print(json_text(summary) if as_json else result_text(summary, out, program()))


def plan(
    recipe: Annotated[Path, Argument(help="A recipe for a public task like yours, with data.test.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the trial runs go.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Search for the layers to freeze, tune and fully train on a board, and print them as recipe keys."""
    from fewfed.common.recipe.reading import read_recipe
    from fewfed.deploy.cli.display import Display
    from fewfed.deploy.workflows import plan as planning

    found = planning.plan(read_recipe(recipe, overrides or ()), out, Display())
    print(json_text(found) if as_json else plan_text(found))


def plan_text(plan: "Plan") -> str:
    """The comparison as comments, then the keys to put in a recipe."""
    lines = ["# layers  full  accuracy  modelled time  upload  estimated memory"]
    for each in plan.tried:
        result = f"{'does not fit':>31}"
        if each.accuracy is not None:
            result = f"{each.accuracy:8.1%}  {each.modelled_s:11.0f} s  {(each.bytes_up or 0) / 1e6:3.0f} MB"
        lines.append(f"# {each.layers:6}  {each.full_layers:4}  {result}  {each.memory_bytes / 1e6:13.0f} MB")
    chosen = plan.chosen
    keys = ["[tune]", 'rule = "plan"', f"layers = {chosen.layers}", f"full_layers = {chosen.full_layers}"]
    return "\n".join(lines + keys)


def presets(as_json: AsJson = False) -> None:
    """List the methods, and when to use each."""
    from fewfed.common.recipe import reading

    known = reading.presets()
    uses = {name: preset["use"] for name, preset in known.items()}
    tables = [
        table_text([title, "Use it"], [row for row in uses.items() if known[row[0]].get("group") == group])
        for group, title in _PRESET_GROUPS.items()
    ]
    print(json_text(uses) if as_json else "\n\n".join(tables))
