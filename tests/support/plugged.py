"""Copies of the example plugins, to be edited."""

import shutil

from support import ROOT

EXAMPLES = ROOT / "examples"
KERNEL = "cuda.warp_linear"


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def kernel_example(folder):
    """The Python file. The .cu file lies beside it."""
    return shutil.copytree(EXAMPLES / "kernel_plugin", folder / "mon noyau") / "warp_linear.py"
