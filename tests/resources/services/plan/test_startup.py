from partitioner.model.xml import parse_domain
from partitioner.resources.common.domains import get_domain_xml
from tests.support.machines import make_machine
from tests.support.specs import make_best_effort_vm, make_realtime_vm, plan_spec


def test_watchdog_is_added_only_on_request():
    xml = get_domain_xml(
        plan_spec(make_machine(4), {"plc": make_realtime_vm(watchdog=True), "hmi": make_best_effort_vm()})
    )
    found = {name: [dict(element.attrib) for element in parse_domain(xml[name]).iter("watchdog")] for name in xml}
    assert found == {"plc": [{"model": "i6300esb", "action": "reset"}], "hmi": []}


def test_start_up_unit_precedes_settings_that_it_may_roll_back():
    settings = [setting for setting in plan_spec(make_machine(4)).settings if setting.phase != "boot"]
    assert settings[0].key == "unit:rtpart.service"
