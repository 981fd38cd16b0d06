import json
import sys
from pathlib import Path

from fewfed.common.models.source import find_model
from fewfed.common.recipe.schema import Task, Tune
from fewfed.common.text.classifier import TextClassifier
from fewfed.deploy.tiny import TOPICS

FEWFED = str(Path(sys.executable).with_name("fewfed"))
ROOT = Path(__file__).parent.parent
TEXTS = [("apple pear",), ("the cat is a very good cat , some owl",), ("",), ("red blue green pink",)]


def classifier_of(model, tune=None, **task):
    task = {"template": "{text} it is {mask} .", "labels": {topic: topic for topic in TOPICS}} | task
    return TextClassifier(find_model(str(model)), Task(**task), Tune(**tune or {"layers": 2}))


def lines_of(run):
    return [json.loads(line) for line in (run / "rounds.jsonl").read_text().splitlines()]


def play(steps, answer):
    """Run a stage's round, with `answer(exchange, name)` standing in for each device."""
    exchanges, replies = [], None
    while True:
        try:
            exchanges.append(steps.send(replies))
        except StopIteration as end:
            return end.value, exchanges
        answers = {name: answer(exchanges[-1], name) for name in exchanges[-1].snapshots}
        replies = {name: reply for name, reply in answers.items() if reply is not None}
