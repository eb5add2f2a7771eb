import pytest

from partitioner.model.cmdline import is_equivalent, parse_argument, parse_cmdline, parse_number
from partitioner.model.hugepages import parse_boot_reservations
from partitioner.model.units import GIB, MIB


@pytest.mark.parametrize(
    ("cmdline", "expected"),
    [
        ("ro\tnohz-full=2-3\n", [("ro", None), ("nohz_full", "2-3")]),
        ('nohz="off" "highres=off" "nosmt"', [("nohz", "off"), ("highres", "off"), ("nosmt", None)]),
        ('acpi_osi="a nosmt -- b" quiet', [("acpi_osi", "a nosmt -- b"), ("quiet", None)]),
        ('root=ZFS="pool/a" empty=', [("root", 'ZFS="pool/a"'), ("empty", "")]),
        ("quiet -- nosmt", [("quiet", None)]),
        ("-- nosmt", []),
        ('title="unterminated nosmt', [("title", "unterminated nosmt")]),
    ],
)
def test_parse_cmdline_follows_kernel_rules(cmdline, expected):
    assert [(argument.name, argument.value) for argument in parse_cmdline(cmdline)] == expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("isolcpus=domain,managed_irq,4,5", "isolcpus=managed_irq,domain,4-5", True),
        ("isolcpus=4-5", "isolcpus=managed_irq,4-5", False),
        ("kvm-intel.ple-gap=0", 'kvm_intel.ple_gap="0"', True),
        ("console=tty-a", "console=tty_a", False),
    ],
)
def test_equivalence_ignores_only_spelling(first, second, expected):
    assert is_equivalent(parse_argument(first), parse_argument(second)) is expected


@pytest.mark.parametrize(
    ("text", "expected"), [("2", 2), ("0x10", 16), ("010", 8), ("1g", GIB), ("2048K", 2 * MIB), ("x", None)]
)
def test_parse_number_follows_memparse(text, expected):
    assert parse_number(text) == expected


@pytest.mark.parametrize(
    ("cmdline", "nodes", "expected"),
    [
        ("hugepages=7", [], {(None, 2 * MIB): 7}),
        ("hugepages=3 default_hugepagesz=1G", [0], {(0, GIB): 3}),
        ("hugepagesz=1G hugepages=3 hugepagesz=2M hugepages=1:8", [0, 1], {(0, GIB): 2, (1, GIB): 1, (1, 2 * MIB): 8}),
        ("hugepagesz=1G hugepages=3 hugepagesz=1G hugepages=9", [0], {(0, GIB): 3}),
        ("hugepagesz=3M hugepages=3", [0], {}),
    ],
)
def test_boot_reservations_pair_counts_with_page_sizes(cmdline, nodes, expected):
    assert parse_boot_reservations(parse_cmdline(cmdline), nodes) == expected
