"""The record of measurements: immutable shards, and the current view of them."""
