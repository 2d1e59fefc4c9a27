"""Test doubles, and makers of models and results."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DOUBLES = Path(__file__).with_name("doubles")
