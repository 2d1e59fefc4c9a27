"""Where tensors live and launches run: host memory, or a GPU through the CUDA driver."""
