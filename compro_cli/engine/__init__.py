"""Inference on onnxruntime: scheduling, the model runner and the decode loop."""
