"""Checks candidates for accuracy and times them, in a process that may crash."""
