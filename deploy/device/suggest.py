"""`fewfed device suggest`: the rows of a device's own pool that its owner should label."""

from contextlib import suppress

import numpy as np

from fewfed.client.storage.datafile import NoRowsError, picture_file
from fewfed.client.storage.intake import ROW_ID, row_id
from fewfed.client.storage.served import Served
from fewfed.client.storage.store import Labels
from fewfed.common.data.examples import END, START, Example
from fewfed.common.errors import InputError
from fewfed.common.models.bundle import read_task
from fewfed.common.seeds import sample
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.workflows.observer import SILENT, Observer
from fewfed.deploy.workflows.suggest import MOST_CANDIDATES, Suggestions, picked, saved_reader


def suggest(folder: DeviceFolder, count: int, rule: str, observer: Observer = SILENT) -> Suggestions:
    with folder.local_data() as local_data, observer.progress("reading") as bar:
        if local_data.settings.live:
            raise InputError("A stream keeps too few rows to choose from. Label rows as you feed them.")
        run, level = Served(folder.path).current()
        with suppress(NoRowsError):  # it is logged, and the stored rows serve
            local_data.refresh()
        store, task, gold = local_data.store, local_data.require_task(), local_data.store.gold()
        if task.shape != read_task(run).shape:
            remedy = "Publish its model first."
            raise InputError(f"The last run read other columns than the served model does. {remedy}")
        blank = Labels.of(store, task).blank
        gold = {at: gold[at] for at in sorted(gold.keys() - blank)}
        pool = np.union1d(store.pool(), np.array(blank, np.int64))
        ids = [*pool[sample(len(pool), MOST_CANDIDATES, 0, "candidates")].tolist(), *gold]
        examples = [Example(store.inputs(at, task.columns), gold.get(at)) for at in ids]
        places = picked(examples, count, rule, saved_reader(run, level, local_data.cache, bar), 0)
        if not places:
            raise InputError(f"{folder.path} has no unlabelled row to suggest. Add some to its data.")
        rows = []
        for at in places:
            cells, path = examples[at].inputs, picture_file(store, ids[at])
            shown = [path] if path else [cell.strip("[]") for cell in cells] if task.length == 1 else cells
            span = store.span(ids[at]) if task.window else []
            rows.append([*span, *shown, "", row_id(ids[at], cells)])
    when = [START, END] if task.window else []
    return Suggestions([*when, *task.columns, task.label_column, ROW_ID], rows)
