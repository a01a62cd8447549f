"""Exports a checkpoint and GPT-2 to a verified ONNX bundle."""
