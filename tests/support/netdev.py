"""A model of network ports: the effects of netlink and ethtool, and the requests that igc rejects."""

import errno
import json

from msgspec import convert, to_builtins

from partitioner.model.tsn import ROOT, Filter, Qdisc
from partitioner.system.net.qdiscs import decode_options, encode_options
from tests.support import igc

_KTHREAD = 0x00200000
# The label of each field, and the mask that ethtool prints when the rule ignores the field.
_FIELDS = {
    "src": ("Src MAC addr", "FF:FF:FF:FF:FF:FF"),
    "dst": ("Dest MAC addr", "FF:FF:FF:FF:FF:FF"),
    "proto": ("Ethertype", "0xFFFF"),
    "vlan-etype": ("VLAN EtherType", "0xffff"),
    "vlan": ("VLAN", "0xffff"),
    "user-def": ("User-defined", "0xffffffffffffffff"),
}
_MAX_MTU = 9216


class Ports:
    """Each port's state is a file under /sys, so that a host's `capture_state()` covers it."""

    def __init__(self, host):
        self.host, self.resets = host, 0
        self.heap_corrupted = False
        self.partner_preempts = True

    def create_ports(self):
        for nic in self.host.machine.nics:
            self.add_link(nic.name, flags=0x1002)
            parameters = {"combined": str(min(nic.tx_queues or 1, len(self.host.machine.cpus))), "rx-usecs": "3"}
            if nic.driver == "igc":
                parameters |= {"eee": "off", "ntuple": "off"}
                if self.host.machine.kernel.at_least(6, 17):
                    parameters |= dict.fromkeys(
                        ["reverse-tsn-txq-prio", "pmac-enabled", "tx-enabled", "verify-enabled"], "off"
                    )
            self.update_state(
                nic.name, parameters=parameters, rules={}, rss=[queue for queue in range(4) for _ in range(4)]
            )
            self.update_state(nic.name, pause={"autoneg": "on", "rx": "on", "tx": "on"})

    def add_link(self, name, flags=0x1003):
        for file, value in {
            "flags": hex(flags),
            "mtu": 1500,
            "carrier": flags & 1,
            "carrier_changes": 0,
            "speed": 1000,
            "duplex": "full",
        }.items():
            self.host.put_file(f"/sys/class/net/{name}/{file}", value)
        self.host.put_file(f"/sys/class/net/{name}/model", json.dumps({"qdiscs": [], "filters": []}))

    def add_irqs(self, address, names, first=140):
        """Add threaded IRQs, as a driver requests them on a PREEMPT_RT kernel."""
        for number, name in enumerate(names, start=first):
            self.host.add_irq(number, name)
            self.host.put_file(f"/sys/bus/pci/devices/{address}/msi_irqs/{number}", "msix")
            self.host.add_thread(number + 500, f"irq/{number}-{name}"[:15], {0}, fifo=50, flags=_KTHREAD)

    def read_state(self, device):
        text = self.host.read_text(f"/sys/class/net/{device}/model")
        if text is None:
            raise OSError(errno.ENODEV, "No such device")
        return json.loads(text)

    def update_state(self, device, **changes):
        self.host.put_file(
            f"/sys/class/net/{device}/model", json.dumps(self.read_state(device) | to_builtins(changes), sort_keys=True)
        )

    # Netlink.

    def set_link(self, device, flags, mask, mtu=None):
        self.host.record_effect(f"link {device}")
        flags |= self.host.read_int(f"/sys/class/net/{device}/flags", 16) & ~mask
        for file, value in {"flags": hex(flags), "carrier": flags & 1, **({"mtu": mtu} if mtu else {})}.items():
            self.host.put_file(f"/sys/class/net/{device}/{file}", value)

    def read_broadcast_cutoff(self, device):
        return self.read_state(device).get("broadcast_cutoff", 1)

    def set_broadcast_cutoff(self, device, cutoff):
        self.host.record_effect(f"broadcast cutoff {device}")
        if self.host.machine.kernel.at_least(6, 4):
            self.update_state(device, broadcast_cutoff=cutoff)

    def list_qdiscs(self, device):
        """Since Linux 6.3, taprio dumps the lower of the configured max_sdu and the one that fits the window."""
        qdiscs = self._get_configured_qdiscs(device)
        has_carrier = self.host.read_text(f"/sys/class/net/{device}/carrier") == "1"
        speed_mbps = self.host.read_int(f"/sys/class/net/{device}/speed") if has_carrier else 10
        for qdisc in qdiscs:
            if qdisc.kind == "taprio" and self.host.machine.kernel.at_least(6, 3):
                qdisc.options.update(_dump_max_sdu(qdisc.options, speed_mbps))
        return qdiscs

    def _get_configured_qdiscs(self, device):
        return convert(self.read_state(device)["qdiscs"], list[Qdisc])

    def put_qdisc(self, device, qdisc):
        self.host.record_effect(f"add {qdisc.kind}")
        present, device_id = self._get_configured_qdiscs(device), self._find_nic(device).pci_id.partition(":")[2]
        options = decode_options(qdisc.kind, encode_options(qdisc.kind, qdisc.options))
        in_place = any(installed.parent == qdisc.parent for installed in present)
        _reject_if(in_place and device_id in igc.I225, errno.EALREADY)
        if qdisc.kind == "taprio":
            _reject_if(("clockid" in options) == ("flags" in options))
            _reject_if(len(options["queues"]) > int(self.read_state(device)["parameters"]["combined"]))
            _reject_if("flags" in options and self._find_nic(device).driver != "igc", errno.EOPNOTSUPP)
            _reject_if(
                igc.list_schedule_errors(options["gates"], options["base_ns"], options["cycle_ns"], device=device_id)
            )
            _reject_if(
                "preemptible" in options and self.read_state(device)["parameters"]["reverse-tsn-txq-prio"] != "on"
            )
        if qdisc.kind == "cbs":
            _reject_if(qdisc.parent & 0xFFFF != 1 + sum(installed.kind == "cbs" for installed in present))
        if qdisc.parent != ROOT and present[0].runs_on_a_timer:
            present[0].options["pending"] = True
        remaining = [installed for installed in present if installed.parent != qdisc.parent]
        self.update_state(device, qdiscs=[*remaining, Qdisc(qdisc.kind, qdisc.handle, qdisc.parent, options)])

    def delete_qdisc(self, device, parent):
        self.host.record_effect("delete qdisc")
        self.resets += parent == ROOT
        qdiscs = self._get_configured_qdiscs(device)
        self.update_state(device, qdiscs=[qdisc for qdisc in qdiscs if parent not in (ROOT, qdisc.parent)])

    def list_filters(self, device, parent=None):
        return [] if parent else convert(self.read_state(device)["filters"], list[Filter])

    def set_filters(self, device, filters):
        self.host.record_effect(f"filters {device}")
        self.update_state(device, filters=filters)

    # ethtool 6.1's command line and output.

    def run_ethtool(self, option, device, *arguments):
        if option == "-i":
            return f"driver: igc\nfirmware-version: {self.host.read_text(f'/firmware/{device}') or ''}\nbus-info:\n"
        state = self.read_state(device)
        parameters, rules = state["parameters"], state["rules"]
        if option in ("-a", "-l", "-c", "-k", "-x", "-n") or option.startswith("--show"):
            return self._format_query(option, state)
        self.host.record_effect(" ".join(("ethtool", option, device, *arguments)))
        match option, arguments:
            case "-X", ("weight", *weights):
                queues = [queue for queue, weight in enumerate(weights) for _ in range(int(weight))]
                state["rss"] = [queues[entry * len(queues) // 16] for entry in range(16)]
            case "-A", _:
                state["pause"] |= dict(zip(arguments[::2], arguments[1::2], strict=True))
            case "-N", ("delete", slot):
                del rules[slot]
            case "-N", ("flow-type", "ether", *rule, "loc", slot):
                _reject_if(parameters["ntuple"] != "on" or rule in rules.values() or {"proto", "vlan"} <= set(rule))
                _reject_if(int(rule[-1]) >= int(parameters["combined"]))
                rules[slot] = rule
            case _, (name, value):
                _reject_if(name not in parameters, errno.EOPNOTSUPP)
                _reject_if(name == "eee" and parameters[name] == value)
                _reject_if(
                    name == "combined" and any("flags" in installed.options for installed in self.list_qdiscs(device))
                )
                # igc_alloc_q_vector() reuses a vector that was allocated for one ring when it pairs two.
                if (
                    name == "combined"
                    and self._find_nic(device).driver == "igc"
                    and int(parameters[name]) <= 2 < int(value)
                ):
                    self.heap_corrupted = True
                parameters[name] = value
                if name == "ntuple":
                    rules.clear()
        self.update_state(device, **state)
        return ""

    def _format_query(self, option, state):
        def get_parameter(name):
            _reject_if(name not in state["parameters"], errno.EOPNOTSUPP)
            return state["parameters"][name]

        match option:
            case "-a":
                _reject_if(not state["pause"], errno.EOPNOTSUPP)
                return "Pause parameters:\nAutonegotiate:\t{autoneg}\nRX:\t\t{rx}\nTX:\t\t{tx}\n".format(
                    **state["pause"]
                )
            case "-l":
                count = get_parameter("combined")
                return f"Pre-set maximums:\nCombined:\t4\nCurrent hardware settings:\nCombined:\t{count}\n"
            case "-c":
                return f"Adaptive RX: n/a  TX: n/a\n\nrx-usecs: {get_parameter('rx-usecs')}\nrx-usecs-irq: n/a\n"
            case "-k":
                return f"rx-checksumming: on\nntuple-filters: {get_parameter('ntuple')}\n"
            case "--show-eee":
                status = "enabled - active" if get_parameter("eee") == "on" else "disabled"
                return f"EEE settings:\n\tEEE status: {status}\n"
            case "--show-priv-flags":
                return f"legacy-rx           : off\nreverse-tsn-txq-prio: {get_parameter('reverse-tsn-txq-prio')}\n"
            case "--show-mm":
                labels = {"pMAC": "pmac-enabled", "TX": "tx-enabled", "Verify": "verify-enabled"}
                lines = [f"{label} enabled: {get_parameter(name)}\n" for label, name in labels.items()]
                return (
                    "".join(lines) + f"TX active: {get_parameter('tx-enabled') if self.partner_preempts else 'off'}\n"
                )
            case "-x":
                rows = (
                    f"{offset:5}: " + "".join(f"{n:6}" for n in state["rss"][offset : offset + 8]) + "\n"
                    for offset in (0, 8)
                )
                return f"RX flow hash indirection table with 4 RX ring(s):\n{''.join(rows)}RSS hash key:\n"
        return "4 RX rings available\n" + "".join(_format_rule(*rule) for rule in state["rules"].items())

    def _find_nic(self, device):
        return next(nic for nic in self.host.machine.nics if nic.name == device)


def _dump_max_sdu(options, speed_mbps):
    """Model taprio_update_queue_max_sdu() for gate lists that open each class once."""
    configured, limits = dict(options.get("max_sdu", ())), []
    for index in range(len(options["queues"])):
        open_ns = sum(interval for mask, interval in options["gates"] if mask >> index & 1)
        computed = max(open_ns * 1000 // (8_000_000 // speed_mbps), 15) - 14
        sizes = [computed] if open_ns != options["cycle_ns"] and computed <= _MAX_MTU else []
        sizes += [configured[index]] if index in configured else []
        limits += [[index, min(sizes)]] if sizes else []
    return {"max_sdu": limits} if limits else {}


def _format_rule(slot, arguments):
    matches, lines = igc.parse_rule(arguments), [f"Filter: {slot}", "\tFlow Type: Raw Ethernet"]
    for name, (label, ignored_mask) in _FIELDS.items():
        zero = "00:00:00:00:00:00" if "MAC" in label else "0x0"
        value, mask = matches.get(name, (zero, ignored_mask))
        lines.append(f"\t{label}: {value.upper().replace('0X', '0x')} mask: {mask or zero}")
    return "\n".join([*lines, f"\tAction: Direct to queue {matches['action'][0]}\n\n"])


def _reject_if(condition, number=errno.EINVAL):
    if condition:
        raise OSError(number, "Operation not supported" if number == errno.EOPNOTSUPP else f"refused: {condition}")
