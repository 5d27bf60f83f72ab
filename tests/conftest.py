import os
import signal

import hypothesis
import jax
import pytest

from shoal.agents.experiment.common import compilation
from shoal.blocks import platforms

jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 2)
os.environ["MPLBACKEND"] = "agg"
# A shell starts background jobs with SIGINT ignored, and some tests interrupt themselves.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests mostly compile, and these take a third off that. jax 0.11 has no older emitters.
_QUICK = ["--xla_backend_optimization_level=1"]
if jax.__version_info__ < (0, 11):
    _QUICK.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(_QUICK))

hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """The workers of one session share a compilation cache, which is not the user's."""
    root = tmp_path_factory.getbasetemp()
    session = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    os.environ["XDG_CACHE_HOME"] = str(session / "cache")


@pytest.fixture(autouse=True)
def _private_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module", autouse=True)
def _bounded_memory():
    """Each compiled program holds memory maps, and a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _room_for_programs():
    """One module alone may compile too many."""
    compilation.make_room_for_programs()


@pytest.fixture(params=["cpu", "gpu"])
def each_platform(request):
    """Runs a test with the forms of each platform, on whichever device there is."""
    with platforms.assume(request.param):
        yield request.param


@pytest.fixture
def compilations():
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
