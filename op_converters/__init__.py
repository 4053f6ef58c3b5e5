"""One converter per ONNX operator. Every module below this folder is found and imported."""
