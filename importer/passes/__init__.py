"""Portable rewrites of the IR. Each returns a new graph, and says whether results may change."""
