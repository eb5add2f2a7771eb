import pytest

from partitioner.model.domain_devices import list_listen_addresses
from tests.support.domains import DOMAIN_MACHINE, define_planned_domain, write_template
from tests.support.specs import get_codes, make_best_effort_vm, plan_spec

SPICE = "<graphics type='spice' port='5930' listen='0.0.0.0'><listen type='address' address='0.0.0.0'/></graphics>"


@pytest.mark.parametrize("keys", [{"display": True}, {"display": {}}, {"iso": "a.iso"}, {"os": "windows", "disk": "a"}])
def test_display_defaults_to_socket_and_has_tablet(keys):
    domain = define_planned_domain(make_best_effort_vm(**keys))
    assert domain.xpath("devices/graphics/listen/@*") == ["socket"]
    assert domain.xpath("devices[video][input/@bus='usb']/controller[@type='usb']/@model") == ["qemu-xhci"]


@pytest.mark.parametrize("keys", [{}, {"disk": "a"}, {"iso": "a", "display": False}, {"iso": "a", "gpu": "00:02.0"}])
def test_vm_has_no_display_unless_requested(keys):
    assert define_planned_domain(make_best_effort_vm(**keys)).find("devices/graphics") is None


def test_display_can_listen_on_socket():
    assert define_planned_domain(make_best_effort_vm(display={"listen": "socket"})).xpath(
        "devices/graphics/listen/@*"
    ) == ["socket"]


@pytest.mark.parametrize(("listen", "warned"), [("0.0.0.0", True), ("::", True), ("::1", False), ("localhost", False)])
def test_display_warns_if_address_is_not_loopback(listen, warned):
    vm = make_best_effort_vm(display={"listen": listen, "port": 5901})
    assert define_planned_domain(vm).xpath("devices/graphics[@autoport='no']/@port") == ["5901"]
    assert ("display-exposed" in get_codes(plan_spec(DOMAIN_MACHINE, {"vm": vm}))) == warned


def test_template_display_is_kept_with_address_from_spec(tmp_path):
    mine = make_best_effort_vm(template=write_template(tmp_path, SPICE))
    assert "display-exposed" in get_codes(plan_spec(DOMAIN_MACHINE, {"vm": mine}))
    closed = define_planned_domain(mine | {"display": True})
    assert (list_listen_addresses(closed), closed.xpath("devices/graphics/@type")) == ([], ["spice"])
    assert define_planned_domain(mine | {"display": False}).xpath("devices/graphics/listen/@type") == ["none"]


def test_display_with_only_port_listens_on_loopback():
    assert list_listen_addresses(define_planned_domain(make_best_effort_vm(display={"port": 5901}))) == ["127.0.0.1"]
