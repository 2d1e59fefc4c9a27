"""The command line: `app` declares the commands, and a module for each does the work."""
