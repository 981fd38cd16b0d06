"""Which model a fleet serves, and whether a new one has earned the place."""

import filecmp
import math
import os
import shutil
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from fewfed.common.errors import DamagedError
from fewfed.common.files import new_folder
from fewfed.common.models.bundle import GRAPHS, bundle_id, bundle_of
from fewfed.common.protocol.serving import Confusions
from fewfed.common.stats.measures import count_of, error_of, kappa_of
from fewfed.server.fleet.folder import FleetFolder, Publication
from fewfed.server.fleet.tasks import waited
from fewfed.server.run.folder import RunFolder

_DELIVERY_S = 120
_CLEARLY = 2.5  # standard errors
_PRESUMED_KAPPA = 0.6  # of a model that was published without being scored on the fleet
_LEAST_KAPPA = 0.2  # below which a model can vouch for no labels


def verdict(new: Confusions, current: Confusions, kappa_then: float | None) -> tuple[bool, str]:
    """On labels that neither model has fitted, the new one must be no worse.

    Spoilt labels are no judge, since both models do badly on them. They show in the current model's having
    lost most of the skill that it had on all labels when it was published.
    """
    if not (count := count_of(new.reserved)):
        return False, "no label is held out to compare the two models on"
    errors, current_errors = error_of(new.reserved), error_of(current.reserved)
    known = current.fitted + current.reserved
    if new.reserved.ndim == 2:
        scores = f"it gets {count - errors:.0f} of {count} held-out labels right, "
        scores += f"and the current model {count - current_errors:.0f}"
        known = known * (known.sum(axis=0) > 0)[:, None]  # the classes that it predicts
        clear = current_errors - errors > _CLEARLY * math.sqrt(count / 2)
    else:
        scores = f"its squared error on {count} held-out labels is {errors / count:.3g}, "
        scores += f"and the current model's {current_errors / count:.3g}"
        clear = errors < current_errors / 4
    if errors > current_errors:
        return False, scores
    kappa_now = kappa_of(known)
    expected = _PRESUMED_KAPPA if kappa_then is None else kappa_then
    if expected >= _LEAST_KAPPA and kappa_now is not None and kappa_now < expected / 2 and not clear:
        before = "" if kappa_then is None else f", and was {kappa_then:.2f}"
        return False, (
            f"the labels contradict the current model (its kappa on them is {kappa_now:.2f}{before}), "
            f"so check them; {scores}"
        )
    return True, scores


def levels_in(run: RunFolder) -> dict[str, int]:
    """Each client's, if the run had levels."""
    records = (each for line in run.read_rounds() for each in line["devices"])
    return {each["name"]: each["level"] for each in records if "level" in each}


def publish(
    folder: FleetFolder, run: Path, skill: float | None = None, reason: str | None = None
) -> Publication:
    """The fleet keeps a copy, so that it can go back to any model without its run.

    With no `reason`, it is the operator's choice.
    """
    model_id, source = bundle_id(bundle_of(run)), RunFolder(run)
    summary = source.read_summary() if source.summary.exists() else {}
    skill = (summary.get("publication") or {}).get("skill") if skill is None else skill
    with folder.lock("records"):
        try:
            folder.bundle(model_id)
        except DamagedError:  # or not there
            shutil.rmtree(folder.model(model_id), ignore_errors=True)
            with new_folder(folder.model(model_id)) as draft:
                shutil.copytree(source.model, RunFolder(draft).model, copy_function=partial(_keep, folder))
        history = folder.history()
        fresh = Publication(
            id=model_id,
            run=run.resolve().name,
            at=0,
            skill=skill,
            levels=levels_in(source),
            masked=summary.get("masked", False),
            private=bool(summary.get("epsilon")),
            accuracy=summary.get("accuracy"),
            estimated_accuracy=summary.get("estimated_accuracy"),
        )
        publication = next((each for each in history.publications if each.id == model_id), fresh)
        reason = reason or f"the operator {'chose' if publication is fresh else 'went back to'} it"
        publication = publication.model_copy(update={"at": time.time(), "reason": reason})
        history.publications.append(publication)
        folder.save(history)
    return publication


def _keep(folder: FleetFolder, source: str, target: str) -> None:
    """A graph is nearly all of a default model, and retraining does not change it, so models share it."""
    for kept in folder.path.glob(f"models/*/model/{GRAPHS}/*/{Path(source).name}"):
        with suppress(OSError):  # as where there are no hard links
            if filecmp.cmp(source, kept, shallow=False):
                return os.link(kept, target)
    shutil.copy2(source, target)


def refusals(folder: FleetFolder, publication: Publication) -> dict[str, str]:
    """Why each device that was offered it did not take it."""
    reports, names = folder.reports(), folder.roster().values()
    offered = sorted(reports.devices.items()) if reports.offered_at == publication.at else []
    return {name: each.fault for name, each in offered if name in names and each.fault}


def delivery_text(folder: FleetFolder, publication: Publication) -> str:
    """After a bounded wait for the devices that are online."""
    names = set(folder.roster().values())

    def serving() -> set[str]:
        reports = folder.reports().devices.items()
        return names & {name for name, each in reports if each.said and each.said.served == publication.id}

    def awaited() -> set[str]:
        online = names & {name for name, each in folder.reports().devices.items() if each.online}
        return online - serving() - refusals(folder, publication).keys()

    if not folder.is_held("service"):
        return "Devices will get it once the fleet is up."
    waited(lambda: not awaited(), _DELIVERY_S)
    done, refused = serving(), refusals(folder, publication)
    sentences = [f"{len(done)} of {len(names)} devices serve it."]
    sentences += [f"{name} did not take it: {reason}." for name, reason in refused.items()]
    if names - done - refused.keys():
        sentences.append("The others will catch up: see `fewfed fleet status`.")
    return " ".join(sentences)
