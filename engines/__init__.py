"""The inference graph, its ONNX and Triton forms, and the back ends that run them."""
