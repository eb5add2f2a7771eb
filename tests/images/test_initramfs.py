import gzip
import lzma
from compression import zstd

import pytest

from partitioner.images.debian import Root
from partitioner.images.initramfs import read_modules_in_load_order
from partitioner.model.finding import CannotRun, Refused

COMPRESSORS = {".ko": bytes, ".ko.xz": lzma.compress, ".ko.gz": gzip.compress, ".ko.zst": zstd.compress}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "boot").mkdir()
    (tmp_path / "boot/vmlinuz-6.12").touch()
    directory = tmp_path / "usr/lib/modules/6.12"
    (directory / "kernel").mkdir(parents=True)
    (directory / "modules.builtin").write_text("kernel/drivers/virtio/virtio.ko\n")
    for name, dependencies in {"virtio_net": "net_failover,virtio", "net-failover": "failover", "failover": ""}.items():
        (directory / f"kernel/{name}.ko.xz").write_bytes(
            lzma.compress(f"\0depends={dependencies}\0name={name}\0".encode())
        )
    return Root(tmp_path)


def test_load_order_lists_module_once_after_its_dependencies(root):
    order = read_modules_in_load_order(root, ["virtio", "virtio-net", "failover"])
    assert list(order) == ["failover", "net_failover", "virtio_net"]


def test_unknown_module_is_refused_with_closest_name(root):
    with pytest.raises(Refused, match="no module virtio_nett") as refusal:
        read_modules_in_load_order(root, ["virtio_nett"])
    assert "virtio_net" in refusal.value.findings[0].remedy


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_module_is_decompressed_by_suffix(root, suffix):
    (root.modules / f"kernel/igc{suffix}").write_bytes(COMPRESSORS[suffix](b"\x7fELF"))
    assert read_modules_in_load_order(root, ["igc"]) == {"igc": b"\x7fELF"}


@pytest.mark.parametrize("suffix", [".ko.xz", ".ko.gz", ".ko.zst"])
def test_truncated_module_fails_the_build(root, suffix):
    (root.modules / f"kernel/igc{suffix}").write_bytes(COMPRESSORS[suffix](b"\x7fELF")[:-3])
    with pytest.raises(CannotRun, match=f"cannot decompress .*igc{suffix}"):
        read_modules_in_load_order(root, ["igc"])
