"""The one loop that runs every stage. It owns metering, evaluation and checkpoints."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any, cast

from flwr.serverapp import Grid

from fewfed.common.errors import PodError, RunError
from fewfed.common.files import FORMAT
from fewfed.common.models.bundle import model_sha256
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.saved import save_model
from fewfed.common.progress import ProgressFile
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import SERVER, Arrays
from fewfed.server.clients.admission import Admission
from fewfed.server.clients.manager import ClientManager
from fewfed.server.clients.pods import Cohort
from fewfed.server.clients.transport import Transport
from fewfed.server.run.checkpoint import Checkpoint
from fewfed.server.run.costs import Ledger, exhausted, level_totals, totals
from fewfed.server.run.evaluation import Evaluator, labelling_figures
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.job import Job
from fewfed.server.run.models import Models
from fewfed.server.run.summary import Results, RoundRecord, Summary
from fewfed.server.run.waiting import WaitingFile
from fewfed.strategies.auto.names import Member
from fewfed.strategies.core.exchange import Round
from fewfed.strategies.core.stage import Stage
from fewfed.strategies.core.state import State
from fewfed.strategies.method import clear_verbs, stages_of

_RECOUNT_ROUNDS = 3
_SCORES = ("accuracy", "macro_f1")


def begin(folder: RunFolder, models: Models, model: Arrays) -> None:
    """Save the first model and checkpoint, so that a run has both however it ends."""
    state = State(Parameters(model))
    save_model(folder.model, models.holder_of(model), state.model)
    Checkpoint(state, cohort=Cohort(masked=True)).save(folder)


class Driver:
    def __init__(
        self,
        folder: RunFolder,
        job: Job,
        grid: Grid,
        models: Models,
        own_worker: Callable[[bytes, float], bytes] | None = None,
    ) -> None:
        recipe = job.recipe
        self._folder, self._job, self._models = folder, job, models
        self._untrained = models.loaded()
        waiting = WaitingFile(folder.waiting, job.joining.roster)
        transport = Transport(grid, folder.work, job.joining.window, own_worker, waiting.note)
        self._now = Checkpoint.load(folder, models.ref_of)
        members = list(map(Member.of, models.members, models.refs))
        self._stages = stages_of(recipe, models.levels, members, models.deepening(recipe))
        admission = Admission(
            self._now.cohort,
            job.joining,
            folder.say,
            clear_verbs(recipe),
            masking=recipe.privacy.masking,
            min_pod=recipe.privacy.min_pod,
        )
        self._clients = ClientManager(
            transport, job.setup, recipe.round, job.joining, folder.say, models.width_of, admission
        )
        self._cache = FeatureCache(Path(recipe.cache.folder or folder.test_cache), recipe.cache.limit_bytes)
        progress = ProgressFile(folder.progress / "the server")
        self._evaluators = {
            each: Evaluator(each, job.test, self._cache, progress, models.others)
            for each in filter(None, [models.main, models.deep])
        }
        self._evaluate_lower = {
            depth: Evaluator(each, job.test, self._cache, progress) for depth, each in models.lower.items()
        }
        self._earlier_wall_s = self._now.wall_s
        self._ledger = Ledger()
        self._test_again_at = 0.0

    def run(self) -> None:
        """Continue from the checkpoint, and write the summary."""
        now = self._now
        with closing(self._cache):
            if not now.lines and self._job.recipe.task.prompted:
                self._record("zero_shot_", self._untrained)
            self._admit(self._clients.gather(self._ledger), launching=True)
            self._require_examples()
            try:
                for stage in self._stages[now.stage :]:
                    if not now.results.get("stopped_by"):
                        self._run_stage(stage)
            except PodError:
                now.save(self._folder)  # the last whole round again, with who is to blame
                raise
            self._folder.write_summary(dict(self._summary()))

    def _run_stage(self, stage: Stage) -> None:
        now, lines = self._now, self._folder.read_rounds()
        while not stage.finished(now.state):
            if spent := exhausted(self._job.recipe, lines, self._wall_s(), stage.name):
                now.state, now.results["stopped_by"] = stage.best(now.state), spent
                break
            line = self._play(stage)
            lines.append({**line, "devices": []})  # which would fill memory
            self._welcome()
        else:
            if now.state.having("gold") and (baseline := stage.gold_only(now.state)):
                self._record("gold_only_", baseline)
        now.results |= cast(Results, stage.findings(now.state))
        now.stage, now.state = now.stage + 1, now.state.for_next_stage()
        self._save()

    def _welcome(self) -> None:
        """Some stages never ask a device that had no labels, so now and then it is asked to recount."""
        state = self._now.state
        due = self._now.lines % _RECOUNT_ROUNDS == 0
        lacking = [name for name, client in state.clients.items() if due and not client.gold]
        if said := self._clients.greet(self._ledger, lacking):
            self._admit(said, launching=False)

    def _admit(self, said: Mapping[str, Description], *, launching: bool) -> None:
        """New pods are saved before they are used, since a device accepts no other in this run."""
        now, before = self._now, self._now.cohort.model_copy()
        state = now.state.accepting(said).but(pods=[])
        levels = {name: level for stage in self._stages for name, level in stage.levels(state).items()}
        now.state = state.but(pods=self._clients.deal(levels, launching=launching), levels=levels)
        if now.cohort != before:
            now.save(self._folder)

    def _require_examples(self) -> None:
        """Emulated devices' data was checked before the run began."""
        clients, labels = self._now.state.clients.values(), self._job.recipe.needs_labels
        if not any(client.gold or (client.pool and not labels) for client in clients):
            wanted = "a labelled" if labels else "an"
            remedy = "Add some to a device's data, or set data.server."
            raise RunError(f"No device holds {wanted} example. {remedy}")

    def _play(self, stage: Stage) -> RoundRecord:
        before, began = self._now.state, time.monotonic()
        if not before.begun:
            before = stage.begin(before)
        after = self._round(stage, before)
        line: dict[str, Any] = {"format": FORMAT, "round": self._now.lines + 1, "stage": stage.name}
        line |= {"stage_round": after.round, "most_rounds": stage.rounds_expected(after)}
        line |= asdict(after.figures) | dict.fromkeys(_SCORES)
        if after.round > before.round:
            line |= self._test(after, last=stage.finished(after))
        line |= {"wall_s": time.monotonic() - began, **self._ledger.line()}
        line |= labelling_figures(line["devices"], self._folder, self._job.hidden)
        self._now.state, self._ledger = after, Ledger()
        self._save(record := cast(RoundRecord, line))
        return record

    def _wall_s(self) -> float:
        return self._earlier_wall_s + time.time() - self._job.began_at

    def _round(self, stage: Stage, state: State) -> State:
        playing, numbers = Round(stage.round(state)), count()
        made: dict[str, list[str]] = {}  # snapshots of this round, which no checkpoint names yet

        def keep(name: str) -> list[str]:
            return [*state.snapshots(name), *made.get(name, [])]

        while playing.exchange:
            turn = [stage.name, state.round, next(numbers)]
            answers = self._clients.exchange(playing.exchange, turn, keep, self._ledger)
            for name, said in (sender for answer in answers for sender in answer.senders.items()):
                made.setdefault(name, []).extend(filter(None, [said.snapshot]))
            playing.advance(answers)
        return playing.result

    def _test(self, state: State, *, last: bool) -> dict[str, float]:
        every, began = self._job.recipe.data.test_every, time.monotonic()
        due = began >= self._test_again_at if every is None else every and state.round % every == 0
        if not (last or due):
            return {}
        scores = self._scores(state.model, settled=last)
        self._test_again_at = began + 3 * (time.monotonic() - began)
        return {name: score for name, score in scores.items() if name not in ("confusion", "set_aside")}

    def _evaluate(self, model: Arrays, *, settled: bool = False) -> dict[str, Any]:
        return self._evaluators[self._models.holder_of(model)](model, settled=settled)

    def _scores(
        self, model: Parameters, depth: int | None = None, *, settled: bool = False
    ) -> dict[str, Any]:
        """Of what a level serves: by default, the deepest."""
        depth = model.serving(depth or self._job.recipe.tune.depth or 0)
        if depth in self._evaluate_lower:
            return self._evaluate_lower[depth](model.level(depth), settled=settled)
        return self._evaluate(model, settled=settled)

    def _record(self, prefix: str, model: Arrays) -> None:
        scores = self._evaluate(model)
        self._now.results |= cast(Results, {prefix + name: scores.get(name) for name in _SCORES})

    def _save(self, line: RoundRecord | None = None) -> None:
        self._now.wall_s = self._wall_s()
        save_model(self._folder.model, self._models.holder_of(self._now.state.model), self._now.state.model)
        self._now.save(self._folder, line)

    def _summary(self) -> Summary:
        state, lines = self._now.state, self._folder.read_rounds()
        contributed = {each["name"] for line in lines for each in line["devices"] if each["contributed"]}
        summary = {
            "format": FORMAT,
            "method": self._job.recipe.method,
            **dict.fromkeys(Results.__annotations__),
            **self._now.results,
            **self._scores(state.model),
            "test_rows": len(self._job.test),
            "classes": self._job.recipe.task.classes,
            "rounds": len(lines),
            "wall_s": self._wall_s(),
            "devices_joined": len(state.clients.keys() - {SERVER}),
            "devices_contributed": len(contributed),
            **totals(lines),
            "masked": self._now.cohort.masked,
            "model_sha256": model_sha256(state.model),
            "levels": self._levels(state.model, lines) if self._models.levels else None,
        }
        return cast(Summary, summary)

    def _levels(self, model: Parameters, lines: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
        scores = {
            depth: self._scores(model, depth) | {"serves": model.serving(depth)}
            for depth in self._job.recipe.levels.trained
        }
        unscored, found = dict.fromkeys(_SCORES), self._now.results.get("levels") or {}
        return {
            str(depth): {**unscored, **found.get(str(depth), {}), **own, **level_totals(lines, depth)}
            for depth, own in scores.items()
        }
