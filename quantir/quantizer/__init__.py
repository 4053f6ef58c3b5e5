"""Calibration and quantization of float models, and the types that they take and give."""

from quantir.quantizer.data import DataFolder
from quantir.quantizer.ranges import Range, Ranges
from quantir.quantizer.summary import Summary

__all__ = ["DataFolder", "Range", "Ranges", "Summary"]
