"""Driver parameters and receive steering of a port, through ethtool."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import override

from msgspec import Struct
from msgspec.structs import replace

from partitioner.model.failures import SettingError
from partitioner.model.finding import Finding, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.model.setting import Setting
from partitioner.model.tsn import IGC_UNPAIRED_QUEUES, RULE_SLOTS
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.tsn.settings import (
    ActivePreemption,
    EthtoolParameter,
    PauseFrames,
    RssWeights,
    SteeringRule,
    SteeringRules,
)
from partitioner.system.host import System
from partitioner.system.netdev import has_link, read_driver, read_link

_UNSUPPORTED = "not supported"
_VALUE_ALIASES = frozendict({"enabled": "on", "disabled": "off", "n/a": _UNSUPPORTED})
# Every field that igc matches: its label in `ethtool -n`, its argument to `ethtool -N`, and the mask that ignores it.
_RULE_FIELDS = (
    ("Src MAC addr", "src", "ff:ff:ff:ff:ff:ff"),
    ("Dest MAC addr", "dst", "ff:ff:ff:ff:ff:ff"),
    ("Ethertype", "proto", "0xffff"),
    ("VLAN EtherType", "vlan-etype", "0xffff"),
    ("VLAN", "vlan", "0xffff"),
    ("User-defined", "user-def", "0xffffffffffffffff"),
)
_PAUSE_LABELS = frozendict(autoneg="Autonegotiate", rx="RX", tx="TX")


class _ParameterSyntax(Struct, frozen=True):
    show_option: str
    label: str
    set_option: str
    code: FindingCode = "drift"
    is_optional: bool = False
    """A driver that does not support the parameter does not have the feature that it would disable."""


_PARAMETERS = frozendict(
    {
        "combined": _ParameterSyntax("-l", "Combined", "-L"),
        "eee": _ParameterSyntax("--show-eee", "EEE status", "--set-eee", "nic-power-saving", is_optional=True),
        "rx-usecs": _ParameterSyntax("-c", "rx-usecs", "-C", is_optional=True),
        "ntuple": _ParameterSyntax("-k", "ntuple-filters", "-K"),
        "reverse-tsn-txq-prio": _ParameterSyntax("--show-priv-flags", "reverse-tsn-txq-prio", "--set-priv-flags"),
        "pmac-enabled": _ParameterSyntax("--show-mm", "pMAC enabled", "--set-mm"),
        "tx-enabled": _ParameterSyntax("--show-mm", "TX enabled", "--set-mm"),
        "verify-enabled": _ParameterSyntax("--show-mm", "Verify enabled", "--set-mm"),
    }
)


class ParameterSnapshot(Struct, frozen=True):
    value: str


class RssSnapshot(Struct, frozen=True):
    table: list[int]


class EthtoolKind(Kind[dict[str, str], ParameterSnapshot]):
    """One driver parameter. The value is the stored form of an `EthtoolParameter`."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: dict[str, str]) -> CheckResult:
        parameter = EthtoolParameter.from_stored(expected)
        found, syntax = _read_parameter(scope.system, parameter), _PARAMETERS[parameter.name]
        is_ok = found == parameter.value or (found == _UNSUPPORTED and syntax.is_optional)
        subject = f"{parameter.name} of {parameter.device}: {setting.why}"
        drift = make_mismatch_error(syntax.code, subject, parameter.value, found, scope.fix_command)
        return evaluate_findings(found, [] if is_ok else [drift], parameter.value)

    @override
    def check_preconditions(self, system: System, setting: Setting, expected: dict[str, str]) -> Iterator[Finding]:
        remedy = "reboot, or reload igc with 3 or more CPUs online; remove any `ethtool -L` that lowers the count"
        # If ethtool fails, `take_snapshot` reports that.
        with suppress(OSError):
            if reason := _find_queue_count_hazard(system, EthtoolParameter.from_stored(expected)):
                yield make_error("queue-count-unsafe", reason, remedy)

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: dict[str, str]) -> ParameterSnapshot:
        return ParameterSnapshot(_read_parameter(system, EthtoolParameter.from_stored(expected)))

    @override
    def write_value(self, system: System, setting: Setting, expected: dict[str, str]) -> None:
        _write_parameter(system, EthtoolParameter.from_stored(expected))

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: dict[str, str], snapshot: ParameterSnapshot
    ) -> None:
        original = replace(EthtoolParameter.from_stored(expected), value=snapshot.value)
        # Writing a parameter's current value resets some ports, and is an error on others.
        if has_link(system, original.device) and original.value not in (
            _UNSUPPORTED,
            _read_parameter(system, original),
        ):
            _write_parameter(system, original)


class FlowControlKind(Kind[PauseFrames, dict[str, str]]):
    """IEEE 802.3x PAUSE frames."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: PauseFrames) -> CheckResult:
        device, parameters = expected.device, expected.parameters
        found = _read_pause_parameters(scope.system, device, parameters)
        drift = make_mismatch_error(
            "nic-flow-control", f"flow control of {device}: {setting.why}", parameters, found, scope.fix_command
        )
        return evaluate_findings(
            found or _UNSUPPORTED, [] if found.items() <= parameters.items() else [drift], parameters
        )

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: PauseFrames) -> dict[str, str]:
        return _read_pause_parameters(system, expected.device, expected.parameters)

    @override
    def write_value(self, system: System, setting: Setting, expected: PauseFrames) -> None:
        self.restore_snapshot(system, setting, expected, expected.parameters)

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: PauseFrames, snapshot: dict[str, str]
    ) -> None:
        if not has_link(system, device := expected.device):
            return
        found = _read_pause_parameters(system, device, snapshot)
        # With autonegotiation, rx and tx show its result, and writing them would only reset the port.
        is_negotiated = found.get("autoneg") == snapshot.get("autoneg") == "on"
        if not is_negotiated and not found.items() <= snapshot.items():
            system.run_command(
                "ethtool", "-A", device, *(argument for name in found for argument in (name, snapshot[name]))
            )


class PreemptionKind(Kind[ActivePreemption]):
    """The result of the MAC merge handshake with the link partner."""

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: ActivePreemption) -> CheckResult:
        device = expected.device
        if _parse_value(_run_query(scope.system, "--show-mm", device), "TX active") == "on":
            return CheckResult("ok", "active", expected="active")
        reason = "the link partner has not verified it" if read_link(scope.system, device).carrier else "it has no link"
        message = f"frame preemption is inactive on {device}, because {reason}; {setting.why}"
        remedy = "connect a link partner with IEEE 802.3br enabled, or remove `preemption`"
        return evaluate_findings("inactive", [make_error("preemption-inactive", message, remedy)], "active")


class RssKind(Kind[RssWeights, RssSnapshot]):
    """The RSS indirection table, which distributes received IP packets over the queues."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: RssWeights) -> CheckResult:
        device, weights = expected.device, expected.weights.split()
        expected_queues = [queue for queue, weight in enumerate(weights) if weight != "0"]
        found = sorted(set(_read_rss_table(scope.system, device)))
        drift = make_mismatch_error(
            "drift", f"the queues of {device} that receive unsteered frames", expected_queues, found, scope.fix_command
        )
        return evaluate_findings(found, [] if found == expected_queues else [drift], expected_queues)

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: RssWeights) -> RssSnapshot:
        return RssSnapshot(_read_rss_table(system, expected.device))

    @override
    def write_value(self, system: System, setting: Setting, expected: RssWeights) -> None:
        system.run_command("ethtool", "-X", expected.device, "weight", *expected.weights.split())

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: RssWeights, snapshot: RssSnapshot) -> None:
        """ethtool and the drivers create only two table layouts: round-robin, or one block for each queue."""
        device, table = expected.device, snapshot.table
        if has_link(system, device) and table != _read_rss_table(system, device):
            counts = Counter[int](table)
            weights = ["weight", *(str(counts[queue]) for queue in range(max(table) + 1))]
            round_robin = ["start", str(min(table)), "equal", str(len(counts))]
            system.run_command("ethtool", "-X", device, *(weights if table == sorted(table) else round_robin))


class SteeringKind(Kind[SteeringRules, dict[str, str | None]]):
    """Receive rules. Every slot of RULE_SLOTS is managed, so a shorter list leaves no stale rule."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: SteeringRules) -> CheckResult:
        device, installed = expected.device, _read_rules(scope.system, expected.device)
        findings = [
            make_mismatch_error(
                "drift", f"receive rule {slot} of {device}", rule, installed.get(slot), scope.fix_command
            )
            for slot, rule in _map_rules_to_slots(expected).items()
            if installed.get(slot) != rule
        ]
        label = f"{len(expected.rules)} rules"
        return evaluate_findings("other rules" if findings else label, findings, label)

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: SteeringRules) -> dict[str, str | None]:
        installed = _read_rules(system, expected.device)
        return {str(slot): installed.get(slot) for slot in RULE_SLOTS}

    @override
    def write_value(self, system: System, setting: Setting, expected: SteeringRules) -> None:
        _set_rules(system, expected.device, _map_rules_to_slots(expected))

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: SteeringRules, snapshot: dict[str, str | None]
    ) -> None:
        if has_link(system, expected.device):
            _set_rules(system, expected.device, {int(slot): rule for slot, rule in snapshot.items()})


def renew_rule(system: System, device: str, rule: SteeringRule) -> None:
    _set_rules(system, device, {rule.slot: rule.arguments})


def _map_rules_to_slots(expected: SteeringRules) -> dict[int, str | None]:
    return dict.fromkeys(RULE_SLOTS) | {rule.slot: rule.arguments for rule in expected.rules}


def _set_rules(system: System, device: str, rules: dict[int, str | None]) -> None:
    """Delete all slots of `rules` before adding any, because igc rejects a rule that exists in another slot."""
    for slot in sorted(rules.keys() & _read_rules(system, device).keys()):
        system.run_command("ethtool", "-N", device, "delete", str(slot))
    for slot, rule in rules.items():
        if rule:
            system.run_command("ethtool", "-N", device, "flow-type", "ether", *rule.split(), "loc", str(slot))


def _read_parameter(system: System, parameter: EthtoolParameter) -> str:
    """Return the current value of `parameter`."""
    syntax = _PARAMETERS[parameter.name]
    return _parse_value(_run_query(system, syntax.show_option, parameter.device), syntax.label)


def _run_query(system: System, option: str, device: str) -> str:
    """Return the output of `ethtool OPTION DEVICE`, or "" if the driver does not support the query."""
    try:
        return system.run_command("ethtool", option, device)
    except OSError as exception:
        if _UNSUPPORTED in str(exception):
            return ""
        raise


def _parse_value(output: str, label: str) -> str:
    # Where a label appears twice, the first is the maximum and the second the current value.
    values = re.findall(rf"^\s*{label}\s*:\s*({_UNSUPPORTED}|\S+)", output, re.MULTILINE) or [_UNSUPPORTED]
    return str(_VALUE_ALIASES.get(values[-1], values[-1]))


def _read_pause_parameters(system: System, device: str, names: Iterable[str]) -> dict[str, str]:
    """Return those of `names` that the driver supports."""
    output = _run_query(system, "-a", device)
    return {name: value for name in names if (value := _parse_value(output, _PAUSE_LABELS[name])) != _UNSUPPORTED}


def _write_parameter(system: System, parameter: EthtoolParameter) -> None:
    if reason := _find_queue_count_hazard(system, parameter):
        raise SettingError(reason)
    system.run_command(
        "ethtool", _PARAMETERS[parameter.name].set_option, parameter.device, parameter.name, parameter.value
    )


def _find_queue_count_hazard(system: System, parameter: EthtoolParameter) -> str | None:
    """igc_alloc_q_vector() stores two rings in a vector that was allocated for one when it starts to pair queues."""
    device, value = parameter.device, parameter.value
    if parameter.name != "combined" or int(value) <= IGC_UNPAIRED_QUEUES or read_driver(system, device) != "igc":
        return None
    count = _read_parameter(system, parameter)
    if count.isdecimal() and int(count) <= IGC_UNPAIRED_QUEUES:
        return f"raising the queue count of {device} from {count} to {value} makes igc corrupt the kernel heap"
    return None


def _read_rss_table(system: System, device: str) -> list[int]:
    rows = re.findall(r"^ *\d+:((?: +\d+)+) *$", system.run_command("ethtool", "-x", device), re.MULTILINE)
    return [int(queue) for row in rows for queue in row.split()]


def _read_rules(system: System, device: str) -> dict[int, str]:
    rules = {}
    for block in system.run_command("ethtool", "-n", device).lower().split("filter: ")[1:]:
        arguments = []
        for label, name, ignored_mask in _RULE_FIELDS:
            # The mask that ethtool prints contains the ignored bits.
            match = re.search(rf"\t{label.lower()}: (\S+) mask: (\S+)", block)
            if match and match[2] != ignored_mask:
                arguments += [name, match[1], *(["m", match[2]] if match[2].strip("0x:") else [])]
        action = re.search(r"direct to queue (\d+)", block)
        rules[int(block.split()[0])] = " ".join([*arguments, "action", action[1] if action else "-1"])
    return rules
