from partitioner.machine.devices import read_iommu_groups, read_nics
from partitioner.machine.facts import Nic
from partitioner.system.host import System
from tests.support.data import needs_data
from tests.support.machines import unpack_capture


def test_virtio_port_has_parent_pci_address_and_usb_port_has_none(tmp_path):
    system = System(tmp_path)
    system.save_file("/sys/class/net/bonding_masters", b"")
    parents = {
        "ens3": "pci0000:00/0000:00:03.0/virtio0",
        "usb0": "pci0000:00/0000:00:14.0/usb2/2-1:1.0",
        "br0": "virtual",
    }
    for name, parent in parents.items():
        system.resolve_path(f"/sys/class/net/{name}").symlink_to(f"../../devices/{parent}/net/{name}")
    assert read_nics(system, {0}) == (Nic("ens3", pci_address="0000:00:03.0"), Nic("usb0"))


def test_iommu_groups_distinguish_disabled_from_unknown(tmp_path):
    assert read_iommu_groups(System(tmp_path)) is None
    (tmp_path / "sys/kernel/iommu_groups").mkdir(parents=True)
    assert read_iommu_groups(System(tmp_path)) == {}


@needs_data
def test_real_ports_match_their_captures():
    full = read_nics(System(unpack_capture("sandybridge-e5-2680-2s-pci-net")), {0, 1})
    assert full[1] == Nic(
        "eth1", "igb", "0000:02:00.3", "8086:1521", node=0, tx_queues=8, ptp_clock=1, mac="02:00:00:00:00:02"
    )
    sparse = read_nics(System(unpack_capture("ryzen-1600-pci-net")), {0})
    assert sparse[0] == Nic("enp3s0", pci_address="0000:03:00.0", pci_id="10ec:8168")
