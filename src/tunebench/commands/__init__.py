"""What the commands other than `tune` do."""
