"""What both detectors share. Nothing here knows which detector it has."""

import os
import sys

# ONNX Runtime and OpenVINO report to their makers from their first import on, whoever makes that. OpenVINO has no
# switch, but does without the package that sends its reports.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
