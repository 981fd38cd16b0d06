"""The manual's links, its generated reference, the messages that it quotes, and its tutorials as written."""

import ast
import csv
import re
import runpy
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from helpers import ROOT, lines_of
from tutorial_fleet import TutorialFleet

from fewfed.deploy.cli.main import app
from fewfed.deploy.cli.terminal import command_of
from fewfed.deploy.engines.inline import Inline
from fewfed.deploy.labelling.session import Session
from fewfed.deploy.simulation import tiny

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md"), *ROOT.glob("examples/*/*.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    titles = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    targets = (each.partition("#") for each in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in targets]


def shell_lines(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines())
    return [words for words in lines if words]


def records(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []
    assert set(DOCS.glob("*.md")) <= {target for target, _ in links(ROOT / "README.md")}


def test_the_reference_of_commands_is_current():
    sections = runpy.run_path(str(DOCS / "write_commands.py"))["sections"]
    assert (DOCS / "commands.md").read_text().endswith(sections())


def test_every_example_uses_commands_and_options_that_exist():
    commands = dict(runpy.run_path(str(DOCS / "write_commands.py"))["commands"](command_of(app)))
    blocks = [block for page in PAGES for kind, block in BLOCK.findall(page.read_text()) if kind == "sh"]
    lines = [" ".join(words) for block in blocks for words in shell_lines(block) if "fewfed" in words]
    assert len(lines) > 40
    for line in lines:
        [name] = [name for name in commands if f" {name} " in f" {line} "]
        known = {flag for each in commands[name].params for flag in each.opts + each.secondary_opts}
        assert set(re.findall(r" (--[\w-]+)", line.partition(name)[2])) <= known, line


def test_troubleshooting_quotes_real_messages():
    folders = "client", "common", "deploy", "server", "strategies"
    trees = (ast.parse(path.read_text()) for folder in folders for path in (ROOT / folder).rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    strings = "\n".join(node.value for node in nodes if isinstance(node.value, str))
    page = (DOCS / "troubleshooting.md").read_text().partition("## Damaged files")[0]
    quoted = [
        part for each in re.findall(r"^\| `(.+?)` \|", page, re.MULTILINE) for part in each.split(" ... ")
    ]
    assert quoted and [part for part in quoted if part not in strings] == []


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """For the default text model: a tiny random one that knows the sample's words."""
    text = " ".join(row["text"] for row in records(ROOT / "examples/demo/train.csv"))
    known = {word for words in tiny.TOPICS.values() for word in words} | tiny.TOPICS.keys()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "_FILLERS", sorted(set(re.findall(r"\w+|[^\w\s]+", text)) - known))
        folder = tmp_path_factory.mktemp("hub") / ("0" * 40)  # named for its commit
        tiny.write_model(folder, "bert", max_position_embeddings=258)
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("ForMaskedLM", "Model"))
    return folder


def label_as_given(rows, _port):
    """In place of a person at the page, which has its own tests."""
    session, given = Session(rows), {row["text"]: row["label"] for row in records("labels.csv")}
    for key, row in rows.get(list(rows.keys)).items():
        if label := given.get(row.inputs[0]):
            session.label(key, label, "chosen", None, False)
    session.finish("fewfed")


@pytest.fixture
def follow(cli, stand_in, tmp_path, monkeypatch):
    """Carries out a tutorial, on the engine that needs no processes. It gives what each step printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fewfed.common.models.source._fetch", lambda *_, **__: stand_in)
    monkeypatch.setattr("fewfed.common.models.source._complete", lambda *_: None)
    monkeypatch.setattr("fewfed.deploy.engines.engine.engine_named", lambda _: Inline())
    monkeypatch.setattr("fewfed.deploy.cli.labelling.serve_page", label_as_given)

    def step(words):
        match words:
            case [".", ".venv/bin/activate"]:
                pass
            case ["python", script, *arguments]:
                monkeypatch.setattr(sys, "argv", [script, *arguments])
                runpy.run_path(str(ROOT / script), run_name="__main__")
            case ["cd", folder]:
                monkeypatch.chdir(folder)
            case ["fewfed", *arguments]:
                status, output, errors = cli(*arguments)
                assert status == 0, errors
                return output
            case _:
                pytest.fail(f"Cannot carry out {words}")
        return ""

    def follow(name, sections=slice(None), step=step):
        printed = ""
        for section in (DOCS / name).read_text().split("\n## ")[sections]:
            for kind, block in BLOCK.findall(section):
                if kind == "python":
                    exec(block, {})
                else:
                    printed += "".join(map(step, shell_lines(block)))
        return printed

    follow.step = step
    return follow


@pytest.mark.slow
def test_the_tutorial_on_texts(follow):
    printed = follow("tutorial-texts.md")
    assert "Estimate" in printed and "the server read only sums" in printed
    progress = [(line["stage_round"], line["most_rounds"]) for line in lines_of(Path("runs/labelled"))]
    assert progress == [(at, 6) for at in range(1, 7)]
    answers = records("answers.csv")
    assert answers[-1]["text"] == "asdf ghjkl qwerty zxcv" and all(row["unfamiliar"] for row in answers)
    assert len(records("doubts.csv")) == 40 and Path("exported/model.onnx").exists()


@pytest.mark.slow
def test_the_tutorial_on_a_sensor_log(follow, capsys):
    printed = follow("tutorial-sensors.md")
    assert capsys.readouterr().out == "running\n"
    assert "a window of 128 readings" in printed and "Accuracy 100.0%" in printed
    states = records("states.csv")
    assert [states[at]["prediction"] for at in (0, len(states) // 2)] == ["running", "rattling"]
    assert [states[at]["unfamiliar"].lower() for at in (0, -1)] == ["false", "true"]


@pytest.mark.slow
def test_the_tutorial_on_a_fleet(follow, monkeypatch, tmp_path):
    """benchmarks/installing.py follows it with real processes, and installs the kits' pins."""
    page, boards = "tutorial-fleet.md", ["phone-a", "phone-b", "phone-c"]
    with ExitStack() as stack:
        fleet = TutorialFleet(stack, monkeypatch, follow.step)
        assert follow(page, slice(3)).count("It holds the device's key") == 3
        for name in boards:
            assert f"{name}/srv/texts.csv" in follow(page, slice(3, 4), fleet.steps_with(name))
        printed = follow(page, slice(4, 6), fleet.steps_with("phone-a"))
        assert "3 of 3 devices contributed" in printed and "from a masked run" in printed
        assert printed.splitlines()[-1].startswith("asdf ghjkl qwerty zxcv,")  # what the board classified
        status = httpx.get(fleet.dashboard.replace("/?", "/status?"), trust_env=False).json()
        assert [each["serving"] for each in status["publications"]] == [3]

        (tmp_path / ".venv").symlink_to(sys.prefix)
        follow(page, slice(6, None), fleet.steps_with("phone-a"))
        assert fleet.started == [*boards, "phone-a"]
