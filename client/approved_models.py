"""The pretrained models that a device may load. A request can choose among them, and name no other."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

from fewfed.client.settings import DeviceSettings
from fewfed.common.errors import InputError, RefusalError
from fewfed.common.models.bundle import GRAPHS
from fewfed.common.models.ref import ModelRef
from fewfed.common.models.source import (
    Pretrained,
    Source,
    ensemble,
    find_model,
    has_torch,
    locate,
    model_files,
    weights_id,
    with_graph,
)
from fewfed.common.protocol.config import COMMIT, ClientConfig, Needed
from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.schema import NETWORKS

log = logging.getLogger(__name__)


class ApprovedModels:
    """A graph runs only if it came in the kit, or if the device made it itself from an approved model."""

    def __init__(self, settings: DeviceSettings) -> None:
        self._settings, self._find, self._with_graph = settings, cache(locate), cache(with_graph)

    def model_of(self, setup: ClientConfig) -> Source:
        """With every member, if it is an ensemble."""
        others = (self.find(each.fingerprint, each.model, each.needs) for each in setup.others or ())
        return ensemble([self.find(setup.fingerprint, setup.model, setup.needs), *others])

    def source_of(self, ref: ModelRef, setup: ClientConfig) -> Source:
        """The run's setup has its name, and says how it is read."""
        if ref.features_only:
            return self.find(ref.fingerprint, setup.encoder, setup.encoder_needs)
        member = next((each for each in setup.others or () if each.fingerprint == ref.fingerprint), None)
        return self.find(ref.fingerprint, (member or setup).model, (member or setup).needs)

    def under(self, bundle: Payload) -> Source:
        """What a saved model was trained on."""
        pretrained = Pretrained.model_validate(bundle.fields["model"]["pretrained"])
        return ensemble(map(self._recorded, pretrained.members))

    def find(self, fingerprint: str, name: str | None, needs: Needed | None) -> Source:
        """It is read as the request says, since a copy in a kit's folder has lost its name."""
        settings, similar = self._settings, False
        if needs and needs.backend == "torch" and not has_torch():
            raise RefusalError(
                "it is a light device, which has no torch and cannot train by gradients; "
                'choose the method auto, with backend = "onnx", or give it a full kit'
            )
        for copy in self._copies(fingerprint, name, needs.revision if needs else None):
            how = needs or copy
            if source := copy.as_recorded(fingerprint, how.reading, how.backend):
                return replace(self._loadable(source), prompt=how.prompt)
            similar |= weights_id(copy.fingerprint) == weights_id(fingerprint) and not copy.graph
        if similar:
            raise RefusalError(
                "its pretrained model's tokenizer, processor or pooling files differ from the server's; "
                "install the same ones, or give it a new kit"
            )
        if needs and not has_torch():
            raise RefusalError(f"its kit has no {name} as {needs.backend}; give it a new kit with --model")
        if settings.approved and name not in settings.approved:
            raise RefusalError(f"its owner has not approved this {name}; give it a new kit with --model")
        raise RefusalError("its pretrained model differs from the server's; install the same one")

    def _recorded(self, before: Pretrained) -> Source:
        revision = before.revision if re.fullmatch(COMMIT, before.revision or "") else None
        needs = Needed(
            revision=revision, reading=before.reading, backend=before.backend, prompt=before.prompt
        )
        return self.find(before.fingerprint, before.name, needs)

    def _loadable(self, source: Source) -> Source:
        pickled = not source.graph and any(file.suffix == ".bin" for file in model_files(source))
        if pickled and has_torch() and tuple(map(int, version("torch").split(".")[:2])) < (2, 6):
            raise RefusalError(
                "its torch is too old to load .bin weights safely; save the model again with "
                "save_pretrained, which writes safetensors, and use that folder"
            )
        try:
            return self._with_graph(source, self._settings.folder / GRAPHS)
        except InputError as error:
            log.warning("%s", error)
            raise RefusalError("it cannot prepare the model for ONNX Runtime; its log says why") from None

    def _copies(self, fingerprint: str, name: str | None, revision: str | None) -> Iterator[Source]:
        """Those that it may use. One on the Hub is fetched last, and only when a request names it."""
        settings = self._settings
        own = [each for source in (settings.model, settings.encoder) if source for each in source.members]
        yield from own
        if fingerprint in NETWORKS and not settings.own:  # our own code, with no weights to trust
            yield find_model(fingerprint)
        try:
            yield from (self._find(each) for each in settings.approved if Path(each).is_absolute())
            allowed = [*settings.approved, *(source.name for source in own)]
            if name and name in allowed and not Path(name).is_absolute() and has_torch():
                try:
                    yield self._find(name, revision)
                except InputError:  # with no network, a cached revision may hold the same files
                    yield self._find(name)
        except InputError as error:
            log.warning("%s", error)
            raise RefusalError("it cannot load a model that its owner approved; its log says why") from None
