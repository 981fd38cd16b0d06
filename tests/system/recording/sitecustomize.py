"""With this folder on PYTHONPATH, a ServerApp copies every reply that it gets into the folder RECEIVED."""

import os
import sys
import time
from pathlib import Path

import safetensors.numpy

_load = safetensors.numpy.load


def _recording(content):
    if sys._getframe(2).f_globals["__name__"] == "fewfed.server.clients.transport":
        Path(os.environ["RECEIVED"], str(time.monotonic_ns())).write_bytes(content)
    return _load(content)


safetensors.numpy.load = _recording
