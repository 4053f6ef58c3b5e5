"""Chooses each tensor's range, and its channels' ratios, by their effect on the outputs."""
