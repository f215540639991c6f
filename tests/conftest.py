import os
import tempfile
from pathlib import Path

import hypothesis
import pytest

# Workers and subprocesses inherit one scratch cache, and never touch the user's.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="unitjax-tests-", ignore_cleanup_errors=True)
    os.environ["UNITJAX_CACHE"] = _cache.name

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compile_cache():
    from unitjax.backend.runtime import use_compile_cache

    use_compile_cache()
    compile_quickly(True)


def compile_quickly(wanted):
    import jax

    quick = wanted and jax.default_backend() == "cpu" and not os.environ.get("UNITJAX_TEST_OPTIMIZED")
    jax.config.update("jax_disable_most_optimizations", quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quick)


@pytest.fixture(autouse=True)
def optimization(request):
    """Tiny models spend their time compiling. Tests of rounding, and those that really train, get the real code."""
    compile_quickly(not any(word in request.node.nodeid for word in ("bfloat16", "learn")))
    yield
    compile_quickly(True)  # shared fixtures must round as the tests that use them do


@pytest.fixture
def real_data():
    if not os.environ.get("UNITJAX_TEST_DATA"):
        pytest.skip("UNITJAX_TEST_DATA does not name a folder of real corpora")
    return Path(os.environ["UNITJAX_TEST_DATA"]) / "data"


@pytest.fixture(scope="session")
def tone_calls(tmp_path_factory):
    from tests import tones

    return tones.build(tmp_path_factory.mktemp("tones"))
