"""A container's user may have no name and no home, which Snakemake expects."""

import getpass
import os

from tunebench.files import cache_folder, expand_user


def missing_user_variables() -> dict[str, str]:
    """What to add to Snakemake's environment."""
    variables = {} if expand_user("~").is_absolute() else {"HOME": str(cache_folder())}
    try:
        getpass.getuser()
    except (KeyError, OSError):
        variables["USER"] = str(os.getuid())
    return variables
