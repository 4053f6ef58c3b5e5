"""The typed tensor IR, its primitives, and the machinery that executes it."""
