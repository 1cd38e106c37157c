import pytest

from keras_h5seq import machine


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7", ("memory.max", "memory.current", "")),
        ("0::/slurm/job_7/step_0", "slurm/job_7", ("memory.high", "memory.current", "")),
        (
            "4:memory:/slurm/job_7/step_0",
            "memory/slurm/job_7",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ),
    ],
)
def test_the_memory_of_a_nested_control_group(tmp_path, monkeypatch, line, folder, files):
    (group := tmp_path / folder).mkdir(parents=True)
    (group / files[0]).write_text("8000\n")
    (group / files[1]).write_text("7500\n")
    (group / "memory.stat").write_text(f"{files[2]}active_file 200\n{files[2]}inactive_file 300\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(line)
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    assert machine._memory_limit.__wrapped__() == 8000
    assert machine.free_memory() == 1000  # the page cache counts as free


def test_a_version_1_limit_on_a_parent_that_is_hidden(tmp_path, monkeypatch):
    group = tmp_path / "memory"
    group.mkdir()
    (group / "memory.limit_in_bytes").write_text("9223372036854771712\n")
    (group / "memory.usage_in_bytes").write_text("7500\n")
    (group / "memory.stat").write_text("hierarchical_memory_limit 8000\ntotal_active_file 500\n")
    (tmp_path / "own").write_text("4:memory:/kubepods/pod_7/container")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    assert machine._memory_limit.__wrapped__() == 8000
    assert machine.free_memory() == 1000
