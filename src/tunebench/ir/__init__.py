"""Typed operations, the graph of a model's boundaries, and their float64 reference."""
