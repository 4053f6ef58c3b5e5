"""The default number of threads keeps to a container's CPU quota."""

import pytest

from quantir.runtime import cores

V1 = "5:memory:/docker/a\n3:cpu,cpuacct:/docker/a"
PERIOD = {"cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/a", {"pod/cpu.max": "200000 100000", "pod/a/cpu.max": "400000 100000"}, 2),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "400000", **PERIOD}, 4),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1", **PERIOD}, 16),
        (None, {}, 16),
    ],
)
def test_the_least_quota_counts(memberships, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 16)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": memberships} if memberships else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cores.default_threads(tmp_path) == expected
