"""The machine: what it is, how it is doing, and who may use its GPUs now."""
