import pytest

from rpnkit.errors import InputError
from rpnkit.runtime.photos import find_photos


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_folders_are_searched_and_litter_is_skipped(tmp_path):
    touch(tmp_path, "b.JPG", "b.png", "in side/a.jpg", "Thumbs.db", ".DS_Store", "._b.JPG", "notes.txt", ".cache/c.jpg")
    (tmp_path / "in side/loop").symlink_to(tmp_path)
    found = find_photos([tmp_path, tmp_path / "b.png", tmp_path / "Thumbs.db"])
    assert [photo.name for photo in found] == ["b.JPG", "b.png", "in side/a.jpg"]


def test_photos_of_one_name_in_two_folders_are_told_apart(tmp_path):
    touch(tmp_path, "day/1.jpg", "night/1.jpg")
    found = find_photos([tmp_path / "day", tmp_path / "night/1.jpg"])
    assert [photo.name for photo in found] == ["day/1.jpg", "night/1.jpg"]


@pytest.mark.parametrize(("name", "message"), [("absent", "does not exist"), ("", "no photos")])
def test_nothing_to_read_is_an_error(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        find_photos([tmp_path / name])
