"""`export --end-to-end`: all of `Predictor` in one ONNX graph, from an image of any size to its detections.

`stages.py` has the arithmetic before and after the network, and `graph.py` wires it together.
"""
