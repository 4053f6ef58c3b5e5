"""How a graph is executed: which operations run together, on which kernel, with what prepared."""
