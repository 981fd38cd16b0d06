"""`fewfed fleet due`: whether training again could give a fleet a better model."""

from pathlib import Path

from fewfed.common.errors import listed
from fewfed.common.recipe.schema import Recipe
from fewfed.common.wording import counted
from fewfed.server.fleet.folder import FleetFolder


def reasons_to_retrain(folder: FleetFolder, recipe: Recipe) -> list[str]:
    """Since the last finished run, published or not, since the same labels would give the same verdict."""
    last = next((run for run in reversed(folder.runs()) if run.state == "finished"), None)
    if last is None:
        return ["The fleet has no record of a finished run."]
    said = folder.said().items()
    # By device, or one that was revoked or erased would hide the others' new labels.
    new = sum(max(0, each.gold - last.gold.get(name, 0)) for name, each in said)
    reasons = [f"The devices have {counted(new, 'new label')}."] if new else []
    if corrected := [
        name for name, each in said if each.correction not in (None, last.corrections.get(name))
    ]:
        reasons.append(f"Labels have been corrected on {listed(corrected)}.")
    files = recipe.data.server or []
    for path in map(Path, [files] if isinstance(files, str) else files):
        if any(each.exists() and each.stat().st_mtime > last.began_at for each in [path, *path.rglob("*")]):
            reasons.append(f"The server's labels in {path} have changed.")
    return reasons + [alert.what for alert in folder.statistics_in_force().alerts]
