import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda_emulator import Emulated, Library
from cuda_support import variants


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Makes a library of emulated kernels, perhaps with an edit to their source."""
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    return lambda edit=None: Library(tmp_path_factory.mktemp("kernels"), edit)


@pytest.fixture(scope="session")
def library(build):
    made = build()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(made.entry, variants()))
    return made


@pytest.fixture
def emulated(library):
    return Emulated(library)
