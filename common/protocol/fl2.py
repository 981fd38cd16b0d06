"""(FL)² needs only `Train`. This is the training of its baseline FedMatch."""

from typing import Annotated

import numpy as np

from fewfed.common.protocol.fedavg import Training, Update
from fewfed.common.protocol.message import Array, Scope, Sizes
from fewfed.common.protocol.model import NONE


class SignedUpdate(Update):
    signature: Annotated[np.ndarray, Array("outputs")] = NONE  # the trained model's logits on fixed noise


class TrainWithPeers(Training[SignedUpdate]):
    verb, phase, reply = "train_with_peers", "train", SignedUpdate

    sigma: np.ndarray  # the part of the weights that gold labels train
    peers: np.ndarray = NONE  # [peers, weights]

    def sizes(self, scope: Scope) -> Sizes:
        return super().sizes(scope) | {"outputs": scope.setup.task.outputs}
