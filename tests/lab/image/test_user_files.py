import tarfile

import pytest

from partitioner.lab.image import user_files
from partitioner.model.finding import Refused


def test_packed_files_are_root_owned_and_readable_with_links_dereferenced(tmp_path):
    (directory := tmp_path / "für plc").mkdir(mode=0o700)
    (directory / "start").touch(mode=0o700)
    (tmp_path / "outside").write_text("text")
    (directory / "link").symlink_to("../outside")
    user_files.pack_files({"/opt/plc": directory}, tmp_path / "disk")
    with tarfile.open(tmp_path / "disk") as archive:
        found = {member.name: (member.mode, member.uid, member.size) for member in archive}
    assert found == {"opt/plc": (0o755, 0, 0), "opt/plc/link": (0o644, 0, 4), "opt/plc/start": (0o755, 0, 0)}


def test_files_larger_than_the_disk_are_refused_before_they_are_read(tmp_path):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(user_files.MAX_BYTES)
    with pytest.raises(Refused, match="exceed 4 GiB"):
        user_files.pack_files({"/large": tmp_path / "large"}, tmp_path / "disk")


def test_dangling_link_is_refused_by_name(tmp_path):
    (tmp_path / "dead").symlink_to("nowhere")
    with pytest.raises(Refused, match="dead"):
        user_files.pack_files({"/dead": tmp_path / "dead"}, tmp_path / "disk")
