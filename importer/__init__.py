"""From an ONNX file to a verified IR graph: loading, conversion and passes."""
