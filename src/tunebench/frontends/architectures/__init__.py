"""One module for each family of models that is read from a checkpoint."""
