"""From a RUN to predictions, scores and an ONNX file."""
