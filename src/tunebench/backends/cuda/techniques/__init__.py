"""Kernels for a convolution or a linear. Each module here is found, and its `propose` is asked."""

import importlib
import pkgutil

MODULES = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
