"""Finds where two runtimes part company."""
