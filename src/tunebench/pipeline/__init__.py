"""The Python side of the Snakemake workflow: what is due, and what each rule does."""
