"""Kernels in C, and the plan rules that swap them in for their numpy twins."""
