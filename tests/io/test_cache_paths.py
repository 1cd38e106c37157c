import os
from unittest import mock

import pytest

from keras_h5seq.io.cache_paths import cache_path_for


def paths_in(folder, count, version):
    return [cache_path_for(str(folder), source, version, False) for source in range(count)]


def create(paths):
    for path in paths:
        with path.draft() as (_, draft):
            path.publish(draft)


def test_a_kept_folder_is_not_listed_again_for_each_of_many_files(tmp_path):
    with (
        mock.patch("os.listdir", wraps=os.listdir) as listdir,
        mock.patch("os.scandir", wraps=os.scandir) as scandir,
    ):
        create(paths_in(tmp_path, 200, "first"))
    assert listdir.call_count + scandir.call_count < 50


@pytest.mark.parametrize("count", [2, 100])
def test_a_new_version_replaces_those_of_this_job_and_of_earlier_ones(tmp_path, count):
    for path in paths_in(tmp_path, count, "of an earlier job"):
        (tmp_path / path.path).touch()
    (tmp_path / "notes-1.txt").touch()
    for version in ("first", "second"):
        paths = paths_in(tmp_path, count, version)
        create(paths)
        names = {os.path.basename(path.path) for path in paths}
        assert set(os.listdir(tmp_path)) == names | {"notes-1.txt"}
