"""Writes TFLite files. As a back end should, it uses only public names. See docs/tflite.md."""
