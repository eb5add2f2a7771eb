"""Setting the CPU frequency that a guest requests, within the range that the plan grants."""

from partitioner.enforce.journal import lock_host, read_current_plan
from partitioner.machine.cpufreq import read_steps
from partitioner.model.finding import Refused, make_error
from partitioner.model.units import format_frequency
from partitioner.resources.common.values import find_settings
from partitioner.resources.power.kinds.cpufreq import get_setting_directory, write_limits
from partitioner.resources.power.settings import Policy
from partitioner.system.host import System


def grant_frequency(system: System, vm_name: str, khz: int) -> None:
    """Set the CPUs of `vm_name` to `khz`, or to the planned frequency for 0. The CPUs come from the stored plan."""
    with lock_host(system):
        plan = read_current_plan(system)
        settings = find_settings(plan.settings if plan else (), Policy)
        policies = {get_setting_directory(setting): policy for setting, policy in settings if setting.vm == vm_name}
        granted = {
            directory: (policy.min_khz, *policy.granted_khz)
            for directory, policy in policies.items()
            if policy.granted_khz
        }
        if khz and not (granted and all(low <= khz <= high for _, low, high in granted.values())):
            message = f"{vm_name} requests {format_frequency(khz)}, which the plan does not grant it"
            raise Refused(make_error("frequency-out-of-range", message, f"widen vm.{vm_name}.frequency_requests"))
        for directory, (planned, _, _) in granted.items():
            # Between two steps of a table, the kernel would round the limits apart.
            step = max((step for step in read_steps(system, directory) if step <= khz), default=khz or planned)
            write_limits(system, directory, step, step)
