"""What the rules of the workflow do."""
