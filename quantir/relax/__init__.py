"""Writes a model as a module of Relax, TVM's graph language. It uses only public names."""
