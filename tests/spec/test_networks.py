import pytest

from partitioner.model.finding import Refused
from tests.support.specs import make_spec

BOTH = {"vms": ["plc", "hmi"]}


def make_nat_network(address):
    return BOTH | {"mode": "nat", "address": address}


@pytest.mark.parametrize(
    ("top", "expected_text"),
    [
        ({"network": {"a": {"vms": ["plx"]}}}, "did you mean `plc`"),
        ({"network": {"a": BOTH | {"mode": "nat"}}}, "needs `address`"),
        ({"network": {"a": BOTH | {"mode": "bridge"}}}, "needs `bridge`"),
        ({"network": {"a": BOTH | {"address": "10.0.0.1/24"}}}, "a private network has no `address`"),
        ({"network": {"a": make_nat_network("10.0.0.1")}}, "192.168.77.1/24"),
        ({"network": {"a": make_nat_network("10.0.0.0/24")}}, "not a host address"),
        ({"network": {"a": make_nat_network("10.0.0.253/24")}}, "followed by 2 free addresses"),
        ({"network": {"a": make_nat_network("127.0.0.1/24")}}, "cannot serve"),
        (
            {"network": {"a": make_nat_network("10.0.0.1/16"), "b": make_nat_network("10.0.7.1/24")}},
            "overlaps network.a",
        ),
        ({"network": {"twelve-signs": BOTH}}, "up to 11"),
        ({"shmem": {"a": BOTH | {"size": "3MiB"}}}, 'write "4 MiB"'),
        ({"shmem": {"a": BOTH | {"size": "4KiB"}}}, 'write "1 MiB"'),
    ],
)
def test_invalid_network_or_shmem_is_refused_with_remedy(top, expected_text):
    with pytest.raises(Refused) as caught:
        make_spec(**top)
    (finding,) = caught.value.findings
    assert expected_text in f"{finding.message} {finding.remedy}"
