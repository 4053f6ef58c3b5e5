"""One converter per ONNX operator. Every module in this folder is found and imported by itself."""
