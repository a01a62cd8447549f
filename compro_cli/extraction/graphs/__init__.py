"""ONNX graphs of the extraction models, built from their published weights without torch."""
