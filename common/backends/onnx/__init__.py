"""Frozen encoders on ONNX Runtime: the server prepares a graph once, and devices run it without torch."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read at import; else its wheels report to Microsoft
