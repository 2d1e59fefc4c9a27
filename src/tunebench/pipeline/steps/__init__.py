"""One module for each rule of the workflow. Its `main` takes the run's folder and arguments."""
