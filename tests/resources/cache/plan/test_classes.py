import shutil
import tarfile

import pytest
from msgspec.structs import replace

from partitioner.machine.facts import Allocation, ResctrlGroup
from partitioner.machine.load import load_machine
from tests.support.cpu_models import add_cpu_features
from tests.support.data import DATA, needs_data
from tests.support.machines import build_example_machines, make_kernel, make_machine, unpack_capture
from tests.support.processor import make_tcc_machine
from tests.support.specs import (
    get_codes,
    get_expected_values,
    get_plan_errors,
    make_best_effort_vm,
    make_realtime_vm,
    plan_spec,
)

L3 = {"L3": Allocation(12, 1, 0xC00)}


def make_vms(cache="50%", hmi=None, **keys):
    return {"plc": make_realtime_vm(cache=cache, **keys), "hmi": make_best_effort_vm(**hmi or {})}


def get_masks(result):
    return {name: vm.l3_mask for name, vm in result.vms.items()}


def get_registers(result, key):
    return [(item["msr"], item["cpus"], item["value"]) for item in get_expected_values(result)[key]["registers"]]


def make_group(mask, in_use=True, cpus=()):
    return ResctrlGroup({"L3": {0: mask}}, frozenset(cpus), in_use)


def test_half_of_tcc_cache_matches_intel_masks_and_class_bits():
    result = plan_spec(build_example_machines()["core-i7-13800hre"], make_vms())
    assert get_masks(result) == {"plc": "0x3f", "hmi": "0xfc0"}
    assert get_registers(result, "cache:plc") == [("0xc91", "0", "0x3f"), ("0xc8f", "8-11", "0x100000000")]
    assert get_registers(result, "cache-ways:default") == [("0xc90", "0", "0xfc0"), ("0xc8f", "0-7,12-19", "0x0")]
    assert get_registers(result, "cache-ways:gpu") == [(hex(0x18B0 + n), "0", "0xfc0") for n in range(4)]


@pytest.mark.parametrize(
    ("cache", "mask"), [("49%", "0x1f"), ("6 ways", "0x3f"), ("12MiB", "0x3f"), ("12.1MiB", "0x7f"), ("1KiB", "0x1")]
)
def test_percentages_round_down_and_sizes_up(cache, mask):
    assert get_masks(plan_spec(make_tcc_machine(), make_vms(cache)))["plc"] == mask


def test_mask_width_follows_published_value_instead_of_way_count():
    assert get_masks(plan_spec(make_tcc_machine("i5-1350PE"), make_vms())) == {"plc": "0xf", "hmi": "0xf0"}


def test_l3_domains_are_split_separately_and_only_with_loop():
    machine = add_cpu_features(make_machine(6, l3_per_node=3), resources=L3)
    three = {
        n: make_realtime_vm(cache="25%", cpus=c, housekeeping="shared")
        for n, c in (("a", "7"), ("b", "8"), ("c", "13"))
    }
    result = plan_spec(machine, three | {"hmi": make_best_effort_vm()})
    assert get_expected_values(result)["resctrl:default"]["schemata"] == {"L3": {"0": "fff", "1": "fc0", "2": "ff8"}}
    assert get_expected_values(result)["resctrl:rtpart-b"]["schemata"] == {"L3": {"0": "fff", "1": "38", "2": "ff8"}}
    assert get_masks(result) == {"a": "0x7", "b": "0x38", "c": "0x7", "hmi": "0xfc0"}


def test_l2_is_split_only_if_loop_shares_it():
    machine = add_cpu_features(make_machine(0, modules=3), resources=L3 | {"L2": Allocation(16)})
    shared, exclusive = (
        get_expected_values(plan_spec(machine, make_vms(cores=cores)))["resctrl:rtpart-plc"] for cores in (1, 3)
    )
    assert shared["schemata"]["L2"] == {"0": "ffff", "2": "ffff", "4": "ff"}
    assert exclusive["schemata"]["L2"] == {"0": "ffff", "2": "ffff", "4": "ffff"}


def test_l2_mask_width_depends_on_core_type():
    parts = {"l2": (1280 << 10, 10), "resources": {"L2": Allocation(10)}}
    result = plan_spec(make_tcc_machine(modules=1, **parts), make_vms(core_type="efficiency"))
    assert ("0xd10", "4", "0xff") in get_registers(result, "cache:plc")
    assert ("0xd10", "4", "0xff00") in get_registers(result, "cache-ways:default")
    unlisted = add_cpu_features(make_machine(4, modules=1), **parts | {"resources": L3 | parts["resources"]})
    assert "l2-not-split" in get_codes(plan_spec(unlisted, make_vms(core_type="efficiency")))


def test_unlisted_cpu_model_uses_msrs_only_if_configured():
    machine = make_tcc_machine("i7-1370P")
    assert "i7-1370P has no L3 cache allocation" in get_plan_errors(machine, make_vms())["cat-unavailable"].message
    result = plan_spec(machine, make_vms(), host={"cache_backend": "msr", "cache_ways": 8})
    assert get_masks(result)["plc"] == "0xf"
    assert "cache-ways:gpu" not in get_expected_values(result)


def test_refusal_distinguishes_disabled_allocation_from_lockdown():
    unbuilt = replace(add_cpu_features(make_machine(4), flags={"cat_l3"}), kernel=make_kernel(X86_CPU_RESCTRL=False))
    assert "disabled" in get_plan_errors(unbuilt, make_vms())["cat-unavailable"].message
    locked = replace(make_tcc_machine(), kernel=make_kernel(lockdown="integrity"))
    assert "Secure Boot" in get_plan_errors(locked, make_vms())["msr-locked-down"].message
    assert (
        get_masks(
            plan_spec(replace(add_cpu_features(make_machine(4), resources=L3), kernel=locked.kernel), make_vms())
        )["plc"]
        == "0x3f"
    )


def test_optional_covers_unsupported_allocation_but_not_oversized_cache():
    result = plan_spec(make_machine(4), make_vms(), optional=["cache"])
    assert [setting.key for setting in result.settings if not setting.enforced] == ["cache:plc"]
    assert (get_masks(result), get_codes(result)) == ({"plc": None, "hmi": None}, ["cat-unavailable"])
    for cache in ("100%", "5%", "13 ways"):
        assert list(get_plan_errors(make_tcc_machine(), make_vms(cache), optional=["cache"])) == ["cache-out-of-range"]


def test_loop_never_gets_shareable_ways():
    assert (
        "0xc00"
        in get_plan_errors(add_cpu_features(make_machine(4), resources=L3), make_vms("11 ways"))[
            "cache-ways-shared"
        ].message
    )


def test_plan_is_refused_if_classes_are_exhausted():
    four = {f"rt{n}": make_realtime_vm(cache="1 way", housekeeping="shared") for n in range(4)}
    assert list(get_plan_errors(make_tcc_machine("i7-1185GRE", 6), four)) == ["closid-exhausted"]
    crowded = add_cpu_features(make_machine(4), resources=L3, classes=2, groups={"theirs": make_group(0x800)})
    assert list(get_plan_errors(crowded, make_vms())) == ["closid-exhausted"]


def test_unmanaged_groups_retain_their_ways_and_cpus():
    def make_machine_with_group(unmanaged_group):
        return add_cpu_features(make_machine(4), resources=L3, groups={"theirs": unmanaged_group})

    assert get_masks(plan_spec(make_machine_with_group(make_group(0x3)), make_vms()))["plc"] == "0xfc"
    assert (
        "theirs" in get_plan_errors(make_machine_with_group(make_group(0xFFF)), make_vms())["cache-ways-shared"].message
    )
    assert get_codes(plan_spec(make_machine_with_group(make_group(0xFFF, in_use=False)), make_vms())) == [
        "cache-ways-shared",
        "frequency-floating",
    ]
    assert list(get_plan_errors(make_machine_with_group(make_group(0x800, cpus={3})), make_vms())) == [
        "cache-class-taken"
    ]


def test_bandwidth_limit_rounds_down_and_uses_default_ways():
    machine, limited = (
        add_cpu_features(make_machine(4), resources=L3, bandwidth=True),
        make_vms(hmi={"memory_bandwidth": "35%"}),
    )
    assert get_expected_values(plan_spec(machine, limited))["resctrl:rtpart-hmi"] == {
        "schemata": {"L3": {"0": "fc0"}, "MB": {"0": "30"}},
        "cpus": "1",
    }
    assert list(get_plan_errors(machine, make_vms(hmi={"memory_bandwidth": "5%"}))) == ["bandwidth-out-of-range"]
    assert list(get_plan_errors(make_tcc_machine(), limited)) == ["mba-unavailable"]
    assert get_codes(plan_spec(make_tcc_machine(), limited, optional=["memory-bandwidth"])) == [
        "mba-unavailable",
        "frequency-floating",
    ]


def load_overlaid_capture(tmp_path, host, resctrl):
    """Load the capture `host` with the capture `resctrl` merged into it."""
    shutil.copytree(unpack_capture(host), tmp_path / "box", symlinks=True)
    with tarfile.open(DATA / "resctrl" / f"{resctrl}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)
        archive.extractall(tmp_path / "box")
    return load_machine(tmp_path / "box")


@needs_data
@pytest.mark.parametrize(
    ("resctrl", "vm_masks", "default_mask"),
    [
        ("l2cdp-l3", {"L3": "3f"}, "fc0"),
        ("l3-mba-4domains", {"L3": "3ff"}, "ffc00"),
        ("l3-min2bits", {"L3": "3ff"}, "ffc00"),
        ("l2-l3-mba", {"L3": "7fe"}, "ff800"),
        ("l3cdp", {"L3CODE": "3ff", "L3DATA": "3ff"}, "ffc00"),
        ("l2-only", None, None),
        ("mba-mbps-no-l3", None, None),
    ],
)
@pytest.mark.slow
def test_real_resctrl_tree_yields_masks_or_refusal(tmp_path, resctrl, vm_masks, default_mask):
    machine = load_overlaid_capture(tmp_path, "tigerlake-i7-1165g7", resctrl)
    if vm_masks is None:
        assert set(get_plan_errors(machine, make_vms(hmi={"memory_bandwidth": "50%"}))) == {
            "cat-unavailable",
            "mba-unavailable",
        }
        return
    settings = get_expected_values(plan_spec(machine, make_vms()))
    assert {name: item["0"] for name, item in settings["resctrl:rtpart-plc"]["schemata"].items()} == vm_masks
    assert {item["0"] for item in settings["resctrl:default"]["schemata"].values()} == {default_mask}


@needs_data
def test_unmounted_resctrl_is_inferred_on_real_server():
    skylake = load_machine(unpack_capture("skylake-4108-2s-pci-net"))
    assert "rdt=l3cat" in get_plan_errors(skylake, make_vms())["cat-unavailable"].remedy
    result = plan_spec(skylake, make_vms(), host={"kernel_args": ["rdt=l3cat"]})
    assert (get_masks(result)["plc"], "resctrl-not-mounted" in get_codes(result)) == ("0x1f", True)


def test_shared_l2_is_split_without_l3():
    result = plan_spec(
        add_cpu_features(make_machine(0, modules=2, l3_per_node=0), resources={"L2": Allocation(8)}), make_vms()
    )
    assert get_expected_values(result)["resctrl:default"]["schemata"] == {"L2": {"0": "ff", "2": "f0"}}
    assert get_masks(result) == {"plc": None, "hmi": None}
