"""Starts Snakemake, and answers the Snakefile when that starts."""
