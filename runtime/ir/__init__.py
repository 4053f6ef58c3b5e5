"""The IR: single-assignment graphs of primitives over typed tensor values."""
