"""Snakemake as `./run tune` starts it, after a look at what it would meet with a traceback."""

import os
import sys
from argparse import ArgumentParser
from pathlib import Path

from snakemake.cli import main as snakemake
from snakemake.common.configfile import load_configfile
from snakemake_interface_common.exceptions import WorkflowError

from tunebench.config.reader import parse_file
from tunebench.errors import ConfigError, TunebenchError
from tunebench.files import can_write_in
from tunebench.pipeline.launch.user import missing_user_variables


def _check_config_file(path: Path) -> None:
    parse_file(path)
    try:
        load_configfile(path)
    except UnicodeError as error:
        raise ConfigError(f"Snakemake reads only UTF-8. Save {path} as that.") from error
    except WorkflowError as error:
        cause = " ".join(str(error.__context__ or error).split())  # Its own text has no line.
        raise ConfigError(f"Snakemake cannot read {path}: {cause}") from error


def main(arguments: list[str]) -> None:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", nargs="*", type=Path, default=[])
    parser.add_argument("--directory", "-d", type=Path, default=Path())
    known, _ = parser.parse_known_args(arguments)
    try:
        for path in known.configfile:
            _check_config_file(path.absolute())
        if not can_write_in(folder := known.directory.absolute()):
            raise ConfigError(f"Cannot work in {folder}. Pass --directory with one of your own.")
        os.environ |= missing_user_variables()
    except TunebenchError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    snakemake(arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
