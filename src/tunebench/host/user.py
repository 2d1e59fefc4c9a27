"""A container's user may have no name and no home, which Snakemake and the Hub's client expect."""

import getpass
import os

from tunebench.files import cache_folder, can_write_in, expand_user


def missing_hub_home() -> dict[str, str]:
    """A place in our cache for the Hub's, where its usual one is not there and cannot be made."""
    usual = expand_user(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "huggingface"
    usable = usual.is_absolute() and (os.access(usual, os.R_OK) or can_write_in(usual))
    chosen = "HF_HOME" in os.environ
    return {} if chosen or usable else {"HF_HOME": str(cache_folder() / "huggingface")}


def missing_user_variables() -> dict[str, str]:
    """What to add to Snakemake's environment."""
    variables = {} if expand_user("~").is_absolute() else {"HOME": str(cache_folder())}
    try:
        getpass.getuser()
    except (KeyError, OSError):
        variables["USER"] = str(os.getuid())
    return variables | missing_hub_home()
