"""The Python side of the Snakemake workflow.

`launch` starts it, `scheduling` finds the jobs that are due, and `steps` has a module for each
rule. `jobs` is what the steps that hold a device share, and `cluster` sizes submissions.
"""
