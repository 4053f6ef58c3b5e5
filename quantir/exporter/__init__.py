"""Writes the IR back as standard ONNX."""
