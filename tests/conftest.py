import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Most of the suite's time is LLVM's, on programs that then run once. XLA's own passes still run.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For child processes.
os.environ["COLUMNS"] = "200"  # So that Rich does not wrap what the tests search for.

settings.register_profile(
    "quick",
    max_examples=5,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=100)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache(tmp_path_factory):
    """Keeps the command line's cache out of the user's home, here and in child processes."""
    folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    jax.config.update("jax_compilation_cache_dir", folder)


@pytest.fixture(autouse=True)
def _small_heap():
    """JAX's caches grow to millions of objects, which every collection would go through again."""
    yield
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The trainer's tests share their compiled steps, and so should share a process.

    Its exhaustive ones would keep that process busy long after the other has finished.
    """
    for item in items:
        if item.path.parent.name == "trainer" and not item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.xdist_group("trainer"))
