"""Runs a graph under a plan. What is timed is this very code."""
