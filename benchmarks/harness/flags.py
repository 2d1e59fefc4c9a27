"""The command line of a benchmark that tunes. It needs neither a GPU nor PyTorch."""

import argparse


def tuning_parser(description):
    """For `parse_known_args`. With abbreviations, it would take the tune's flags for its own."""
    return argparse.ArgumentParser(
        description=description,
        epilog="Other flags go to `tunebench tune`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
