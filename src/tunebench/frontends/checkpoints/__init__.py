"""Safetensors checkpoints: their tensors, their configs and their adapters."""
