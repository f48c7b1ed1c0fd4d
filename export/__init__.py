"""From a checkpoint to ONNX graphs and engines."""
