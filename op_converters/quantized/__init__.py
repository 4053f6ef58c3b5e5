"""Operators that make, read or compute on quantized codes, whatever their domain."""
