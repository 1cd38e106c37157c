import pytest

from keras_h5seq import machine


@pytest.mark.parametrize(
    ("line", "setting"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("4:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
    ],
)
def test_the_memory_limit_of_a_nested_control_group(tmp_path, monkeypatch, line, setting):
    (tmp_path / setting).parent.mkdir(parents=True)
    (tmp_path / setting).write_text("123456\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(line)
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    assert machine.memory_limit.__wrapped__() == 123456
