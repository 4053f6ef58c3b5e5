"""The quantization operators that other toolchains add to ONNX."""
