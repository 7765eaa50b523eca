import errno

import pytest

from gradlib._core.files import atomic_write


def test_a_failed_write_leaves_the_old_file_and_no_scratch(tmp_path):
    target = tmp_path / "model.dp"
    target.write_text("old")
    with pytest.raises(RuntimeError), atomic_write(target) as scratch:
        scratch.write_text("half")
        raise RuntimeError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.dp", "old")]


@pytest.mark.parametrize("names_the_scratch", [False, True])
def test_a_failed_write_names_its_file(tmp_path, names_the_scratch):
    with pytest.raises(OSError, match=r"No space.*/inner'") as failure:  # noqa: SIM117
        with atomic_write(tmp_path / "outer"), atomic_write(tmp_path / "inner") as scratch:
            raise OSError(errno.ENOSPC, "No space", *[str(scratch)] * names_the_scratch)
    assert failure.value.errno == errno.ENOSPC


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with atomic_write(tmp_path / "link") as scratch:
        scratch.write_text("new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == "new"


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"), atomic_write(tmp_path / "nowhere" / "x"):
        pass
