"""The ONNX standard's operators, apart from the quantized ones."""
