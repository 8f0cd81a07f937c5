import os

import jax
import matplotlib
import pytest
from hypothesis import HealthCheck, Phase, settings

jax.config.update("jax_num_cpu_devices", 4)
matplotlib.use("Agg")
os.environ["KERAS_BACKEND"] = "jax"

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # Shrinking would compile hundreds of programs.
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=1000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture(autouse=True, scope="module")
def _clear_jax_caches():
    # Each executable holds memory maps, and the operating system limits their number per process.
    yield
    jax.clear_caches()
