"""`fewfed device suggest`: the rows of a device's own pool that its owner should label."""

from contextlib import suppress

import numpy as np

from fewfed.client.held.datafile import NoRowsError, picture_file
from fewfed.client.held.intake import ROW_ID, row_id
from fewfed.client.held.labels import Labels
from fewfed.client.held.served import Served
from fewfed.common.data.examples import Example
from fewfed.common.errors import InputError
from fewfed.common.models.saved import load_model
from fewfed.common.seeds import sample
from fewfed.deploy.board.folder import DeviceFolder
from fewfed.deploy.commands.suggest import MOST_CANDIDATES, Reader, picked
from fewfed.deploy.output import csv_text, progress_bar


def suggest_csv(folder: DeviceFolder, count: int, rule: str) -> str:
    with folder.holdings() as holdings, progress_bar("reading") as bar:
        if holdings.settings.live:
            raise InputError("A stream keeps no pool to choose from. Label rows as you feed them.")
        classifier, model = load_model(*Served(folder.path).current())
        with suppress(NoRowsError):  # it is logged, and the stored rows serve
            holdings.refresh()
        store, task, gold = holdings.store, holdings.require_task(), holdings.store.gold()
        if task.shape != classifier.task.shape:
            raise InputError(
                "The last run read other columns than the served model does. Publish its model first."
            )
        blank = Labels.of(store, task).blank
        gold = {at: gold[at] for at in sorted(gold.keys() - blank)}
        pool = np.union1d(store.pool(), np.array(blank, np.int64))
        ids = [*pool[sample(len(pool), MOST_CANDIDATES, 0, "candidates")].tolist(), *gold]
        examples = [Example(store.inputs(at, task.columns), gold.get(at)) for at in ids]
        places = picked(examples, count, rule, Reader(classifier, model, "auto", holdings.cache, bar), 0)
        if not places:
            raise InputError(f"{folder.path} has no unlabelled row to suggest. Add some to its data.")
        rows = []
        for at in places:
            cells, path = examples[at].inputs, picture_file(store, ids[at])
            shown = [path] if path else [cell.strip("[]") for cell in cells] if task.length == 1 else cells
            rows.append([*shown, "", row_id(ids[at], cells)])
    return csv_text([[*task.columns, task.label_column, ROW_ID], *rows])
