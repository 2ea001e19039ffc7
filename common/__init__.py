"""What both detectors share. Nothing here knows which detector it has."""

import os

# ONNX Runtime reports to its makers unless this is set before its first import, which PyTorch's exporter may make.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
