from partitioner.images import cache
from partitioner.lab.vm import snapshot


def boot_host(directory):
    (directory / snapshot.STATE).write_text("memory")
    (directory / "root.qcow2").write_text("clean")


def test_host_writes_to_private_overlays_and_survives_removal_of_its_snapshot():
    with cache.open_scratch_directory() as first, cache.open_scratch_directory() as second:
        snapshot.restore_snapshot("host", boot_host, first, print)
        (first / "root.qcow2").write_text("used")
        snapshot.restore_snapshot("host", None, second, print)
        cache.clear_cache()
        assert {path.name: path.read_text() for path in second.iterdir()} == {
            snapshot.STATE: "memory",
            "root.qcow2": "clean",
        }
