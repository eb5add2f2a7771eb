"""The `hmi-reboot` load: rebooting best-effort guests repeatedly."""

import time
from collections.abc import Sequence
from threading import Event, Thread

from partitioner.agent.client import read_agent_status
from partitioner.agent.messages import Hello
from partitioner.model.finding import CheckFailed, Failure, make_error
from partitioner.runs.format import LoadProof
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import connect_hypervisor
from partitioner.system.waiting import wait_until

BOOT_TIMEOUT_S = 300.0
_POLL_INTERVAL_S = 0.5


class Reboots:
    """Reboots each guest as soon as its agent responds. The VM never stops, so it keeps running if rtpart is killed."""

    def __init__(self, system: System, names: Sequence[str], delay_ns: int) -> None:
        self._system, self._stop = system, Event()
        self._counts = dict.fromkeys(names, 0)
        self._errors: dict[str, str] = {}
        self._start_ns, self._end_ns = time.monotonic_ns() + delay_ns, 0
        self._threads = [
            Thread(target=self._reboot_until_stopped, args=[name, delay_ns], daemon=True) for name in names
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Stop rebooting, and wait until every guest has booted."""
        self._end_ns = self._end_ns or time.monotonic_ns()
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def check_reboots(self) -> None:
        for name, count in self._counts.items():
            if error_message := self._errors.get(name, None if count else "it was not rebooted during the run"):
                raise CheckFailed(
                    make_error(
                        "load-failed", f"{name}: {error_message}", "read the guest's console log, and measure again"
                    )
                )

    def get_load_proof(self) -> tuple[LoadProof, ...]:
        elapsed = max((self._end_ns or time.monotonic_ns()) - self._start_ns, 0)
        return tuple(LoadProof(name, 0, elapsed, reboots=count) for name, count in self._counts.items())

    def _reboot_until_stopped(self, name: str, delay_ns: int) -> None:
        self._stop.wait(delay_ns / 1e9)
        try:
            boot_id = self._wait_for_boot(name, None)
            while not self._stop.is_set():
                connect_hypervisor(self._system).reboot_domain(name)
                boot_id = self._wait_for_boot(name, boot_id)
                self._counts[name] += 1
        except (OSError, Failure) as error:
            self._errors[name] = str(error)

    def _wait_for_boot(self, name: str, last_boot_id: int | None) -> int:
        def read_new_hello() -> Hello | None:
            status = read_agent_status(self._system, name)
            hello = status.hello if status and not status.silent else None
            return hello if hello and hello.boot_id != last_boot_id else None

        if not (hello := wait_until(read_new_hello, BOOT_TIMEOUT_S, _POLL_INTERVAL_S)):
            raise TimeoutError(f"its agent was not back from a reboot within {BOOT_TIMEOUT_S:g} s")
        return hello.boot_id
