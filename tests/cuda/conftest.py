import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda_emulator import Emulated, Library


@pytest.fixture(scope="session", autouse=True)
def nvrtc_builds(request):
    """Starts the selected compilations at once, so that they overlap the emulated tests."""
    pool, futures = ThreadPoolExecutor(max(1, os.cpu_count() - 1)), {}
    for item in request.session.items:
        if item.originalname == "test_every_variant_stays_in_registers":
            target = item.callspec.params["variant"], item.callspec.params["architecture"]
            futures[target] = pool.submit(item.module.compiler.build, *target)
    yield futures
    pool.shutdown(cancel_futures=True)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Makes a library of emulated kernels, perhaps with an edit to their source."""
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    return lambda edit=None: Library(tmp_path_factory.mktemp("kernels"), edit)


@pytest.fixture(scope="session")
def library(build, request):
    """Compiles on all cores the variants that selected tests name, and others when called."""
    made, name = build(), "test_every_variant_on_ordinary_and_hard_rows"
    tests = [item for item in request.session.items if item.originalname == name]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(made.entry, [test.callspec.params["variant"] for test in tests]))
    return made


@pytest.fixture
def emulated(library):
    return Emulated(library)
