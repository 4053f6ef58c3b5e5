"""Turns a quantized graph into one that computes in integers only. See docs/lowering.md."""
