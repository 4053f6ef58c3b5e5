"""ONNX Runtime's own float operators, most of them fusions of standard ones."""
