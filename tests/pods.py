"""Devices that only mask: each is given its update, and has a real key and a real record of nonces."""

import numpy as np

from fewfed.client.masking import Masker
from fewfed.common.errors import RefusalError
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.fedavg import Train, Update
from fewfed.common.protocol.masks import Reveal
from fewfed.common.protocol.message import Envelope, read_request
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Payload

REQUEST = Train(epochs=1, examples="gold", hold_out=False, gold_weight=1, progress=0)
MODEL = Parameters(weights=np.ones(2))
LAYOUT = Update.layout({"weights": 2, "statistics": 0})
RUN = "0" * 32


class Member:
    def __init__(self, folder, delta=(0.25, 0), **consent):
        self.masker, self.delta = Masker(folder, Consent(**consent)), np.array(delta, float)
        self.key = self.masker.public_key

    def answer(self, payload):
        request, model = read_request(payload)
        try:
            if isinstance(request, Reveal):
                return self.masker.reveal(request)
            reply = Update(share=1, count=1, delta=self.delta, envelope=Envelope(gold=1, pool=0, status=0.5))
            if not (admitted := self.masker.admit(request, payload)):
                return reply.payload()
            return admitted.sent or self.masker.masked(admitted, request, model, LAYOUT, reply)
        except RefusalError as error:
            return Payload.failure(str(error))
