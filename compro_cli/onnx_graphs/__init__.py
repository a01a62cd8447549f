"""Building, quantizing and saving ONNX graphs, for bundles and for the extraction models."""
