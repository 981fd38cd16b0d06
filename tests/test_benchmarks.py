"""The benchmarks are too long to run here, but they must keep up with the source's names."""

import pkgutil
from importlib import import_module

import pytest

import benchmarks

NAMES = {each.name for each in pkgutil.iter_modules(benchmarks.__path__)}


@pytest.mark.parametrize("name", sorted(NAMES - {"setfit_baseline"}))  # which has an environment of its own
def test_a_benchmark_imports(name):
    import_module(f"benchmarks.{name}")
