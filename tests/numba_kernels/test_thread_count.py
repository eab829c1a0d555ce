"""The default thread count: variables, cores and a container's CPU quota."""

import pytest

from kernel_support import python
from normops.runtime import cgroups, threads


def version_1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def groups(tmp_path, monkeypatch):
    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    return make


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "200000 50000\n"}, 4),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None),
        ("0::/\n", {"cpu.max": "1 0"}, None),
        ("0::/\n", {"cpu.max": ""}, None),
        ("0::/\n", {}, None),
        ("nonsense", {}, None),
        ("0::/a/b:c\n", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "max 100000"}, 3),
        ("0::/a/b\n", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "500000 100000"}, 3),
        ("0::/a/b\n", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "200000 100000"}, 2),
        ("0::/a\n", {"a/cpu.max": "max 100000", "other/cpu.max": "100000 100000"}, None),
        ("2:cpu:/\n0::/\n", version_1("cpu", 150000), 2),
        ("2:cpu:/\n", version_1("cpu", -1), None),
        ("2:cpuset:/\n", version_1("cpu", 100000), None),
        ("2:cpuacct,cpu:/a/b\n", version_1("cpu/a", 300000) | version_1("cpu/a/b", -1), 3),
        ("2:cpu,cpuacct:/docker/1f\n", version_1("cpu,cpuacct", 400000), 4),
        ("2:cpu:/docker/1f/a\n", version_1("cpu", 400000) | version_1("cpu/a", 200000), 2),
    ],
)
def test_the_quota_is_the_tightest_above_the_process(groups, membership, files, cores):
    groups(membership, files)
    assert cgroups.cpu_quota() == cores


@pytest.mark.usefixtures("groups")
def test_a_system_without_groups_has_no_quota():
    assert cgroups.cpu_quota() is None


@pytest.mark.parametrize(("quota", "cores"), [("300000", 3), ("9900000", 8), ("max", 8)])
def test_usable_cores(groups, monkeypatch, quota, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    groups("0::/\n", {"cpu.max": f"{quota} 100000"})
    assert threads.usable_cores() == cores


@pytest.mark.parametrize(
    ("numba", "omp", "count"),
    [("", "4,2", 4), ("", " 3 ", 3), ("", "5 , 1", 5), (" 6\n", "2", 6), ("0", "2", 2)]
    + [("", text, 0) for text in ("", "-1", "many", "2.5", ",2")],
)
def test_variables_as_people_type_them(monkeypatch, numba, omp, count):
    monkeypatch.setenv("NUMBA_NUM_THREADS", numba)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    assert threads._from_environment() == count


@pytest.mark.parametrize(("omp", "expected"), [("", "3 3 2 5 5"), ("4,2", "4 4 2 5 5")])
def test_the_quota_caps_arrays_and_tensors_unless_more_is_asked_for(omp, expected):
    code = """
        import importlib, types
        os.sched_getaffinity = lambda _: set(range(8))
        normops.runtime.cgroups.cpu_quota = lambda: 3
        importlib.reload(normops.runtime.threads)
        from normops.runtime import team
        def beside(count):
            sys.modules["torch"] = types.SimpleNamespace(get_num_threads=lambda: count)
            return team.beside_torch(100)[0]
        print(team.own(100)[0], beside(8), beside(2), end=" ")
        normops.set_num_threads(5)
        print(team.own(100)[0], beside(8))
    """
    assert python(code, OMP_NUM_THREADS=omp, NUMBA_NUM_THREADS="") == expected
