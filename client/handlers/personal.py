"""Save a personal model in this device's folder, and say only how adapting did on held-out labels."""

from fewfed.client.context import RequestContext
from fewfed.client.personal import FEWEST_LABELS, Personaliser
from fewfed.common.data.examples import Example
from fewfed.common.models.saved import save_model
from fewfed.common.protocol.personal import Adapt, AdaptSums


def adapt(request: Adapt, context: RequestContext) -> AdaptSums:
    setup, labelled = context.setup, context.labels.gold.items()
    examples = [Example(context.store.inputs(each, setup.task.columns), label) for each, label in labelled]
    if len(examples) < FEWEST_LABELS:
        return AdaptSums()
    personaliser = Personaliser(
        context.encoder,
        context.model,
        setup.update,
        setup.personal,
        setup.precision,
        context.cache,
        context.callback,
    ).loosened()
    model, verdict = personaliser.chosen(examples)
    tried = verdict.evidence
    save_model(context.store.folder / "personal" / "model", personaliser.encoder, model)
    return AdaptSums(
        devices=bool(tried.held_out), held_out=tried.held_out, before=tried.before, after=tried.after
    )
