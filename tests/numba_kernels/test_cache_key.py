"""Machine code is reused only by a process that would have compiled the same."""

import importlib.util
import shutil
from pathlib import Path

import pytest

import normops
from kernel_support import python

KEY = """
from normops.runtime import disk_cache
disk_cache.cached = lambda key, build: (print(key), sys.exit())
normops.layer_norm(x)
"""


@pytest.fixture(scope="module")
def key():
    return python(KEY)


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(Path(normops.__file__).parent, tmp_path / "normops")


def test_the_key_does_not_depend_on_the_process_or_the_folder(key, package):
    assert python(KEY, PYTHONPATH=package.parent) == key


@pytest.mark.parametrize(
    "change",
    [
        "import sysconfig; sysconfig.get_config_vars()['SOABI'] = 'cpython-314t'",
        "import sysconfig; sysconfig.get_config_vars(); sys.abiflags = 'td'",
        "numpy.__version__ = '9.0.0'",
        "import llvmlite; llvmlite.__version__ = '9.0.0'",
        "normops.runtime.threads.MAX_THREADS = 512",
    ],
)
def test_the_key_covers_the_abi(key, change):
    assert python(change + KEY) != key


@pytest.mark.parametrize("file", ["runtime/threads.py", "arrays/dtypes.py"])
def test_the_key_covers_sources_outside_the_kernels(key, package, file):
    with (package / file).open("a") as source:
        source.write("CONSTANT = 1\n")
    assert python(KEY, PYTHONPATH=package.parent) != key


def test_the_key_covers_numbas_version_without_importing_it(key, tmp_path):
    import numba

    text = Path(importlib.util.find_spec("numba._version").origin).read_text()
    assert numba.__version__ in text
    other = tmp_path / "numba"
    other.mkdir()
    (other / "__init__.py").write_text("raise SystemExit('imported')")
    (other / "_version.py").write_text(text.replace(numba.__version__, "9.0.0"))
    assert python(f"sys.path.insert(0, {str(tmp_path)!r})" + KEY) != key
