import os

from partitioner.system.outputs import save_result


def test_save_result_follows_umask_and_keeps_mode_of_replaced_file(tmp_path):
    original_umask = os.umask(0o077)
    try:
        save_result(path := tmp_path / "report.html", b"first")
        assert path.stat().st_mode & 0o777 == 0o600
        path.chmod(0o640)
        save_result(path, b"second")
    finally:
        os.umask(original_umask)
    assert (path.stat().st_mode & 0o777, path.read_bytes()) == (0o640, b"second")
