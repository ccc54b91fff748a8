"""Discovers architectures and SDKs by scanning their packages, so that adding one needs no registration."""

import importlib
import pkgutil
from typing import Any


def collect_module_attributes(package_name: str, attribute_name: str) -> list[Any]:
    """Import every module of a package, and return the value of `attribute_name` from each module that defines it."""
    module_infos = pkgutil.iter_modules(importlib.import_module(package_name).__path__)
    modules = (importlib.import_module(f"{package_name}.{module_info.name}") for module_info in module_infos)
    return [getattr(module, attribute_name) for module in modules if hasattr(module, attribute_name)]
