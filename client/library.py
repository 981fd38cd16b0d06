"""The pretrained models that a device may load. A request can choose among them, and name no other."""

import logging
from functools import cache
from pathlib import Path

from fewfed.client.settings import DeviceSettings
from fewfed.common.errors import InputError
from fewfed.common.messages import Packet
from fewfed.common.models.source import Source, find_model
from fewfed.common.recipe.schema import NETWORKS
from fewfed.common.recipe.setup import Setup

log = logging.getLogger(__name__)


class Library:
    def __init__(self, settings: DeviceSettings) -> None:
        self._settings, self._find = settings, cache(find_model)

    def model_of(self, setup: Setup) -> Source:
        return self.find(setup.fingerprint, setup.model)

    def encoder_of(self, setup: Setup) -> Source:
        return self.find(setup.keep.encoder or "", setup.encoder)

    def under(self, bundle: Packet) -> Source:
        """The one that a saved model was trained on."""
        pretrained = bundle.fields["model"]["pretrained"]
        return self.find(pretrained["fingerprint"], pretrained["name"])

    def find(self, fingerprint: str, name: str | None) -> Source:
        """One on the Hub is fetched only when a run names it."""
        settings = self._settings
        for source in (settings.model, settings.encoder):
            if source and source.fingerprint == fingerprint:
                return source
        if fingerprint in NETWORKS and not settings.own:  # our own code, with no weights to trust
            return self._find(fingerprint)
        for approved in settings.approved:
            try:
                if (approved == name or Path(approved).is_absolute()) and self._find(
                    approved
                ).fingerprint == fingerprint:
                    return self._find(approved)
            except InputError as error:
                log.warning("%s", error)
                raise InputError("it cannot load a model that its owner approved; its log says why") from None
        if settings.approved and name not in settings.approved:
            raise InputError(f"its owner has not approved this {name}; give it a new kit with --model")
        raise InputError("its pretrained model differs from the server's; install the same one")
