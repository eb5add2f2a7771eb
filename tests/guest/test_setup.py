"""The guest's init and rtpart-tune, with fake programs."""

import subprocess

import pytest

from partitioner.system.paths import get_shipped_path
from tests.support.namespaces import needs_namespaces

# sleep is a shell function that counts seconds, and changes the port's state as an igc does after a reset.
TUNE = """
mount -t tmpfs run /run && mount -t tmpfs sys /sys && mount -t tmpfs proc /proc && : >/proc/cmdline
mkdir -p /run/rtpart /run/rtpart-time /sys/class/net/field && echo 5 >/run/rtpart-time/lock-timeout
echo 'SLAVE 1' >/run/rtpart-time/ptp
echo 'echo 0 >/sys/class/net/field/carrier' >/run/rtpart/80-queues-field.sh
elapsed=0
sleep() {
    elapsed=$((elapsed + 1))
    [ $elapsed != $CARRIER_TIME ] || echo 1 >/sys/class/net/field/carrier
    [ $elapsed != $LOCK_TIME ] || echo 'SLAVE 2' >/run/rtpart-time/ptp
}
. "$0"
echo $elapsed
"""


def test_init_does_not_continue_after_a_failure_when_poweroff_returns():
    # Only the function definition is run: the rest of the script needs to be process 1 of a guest.
    definition = get_shipped_path("guest/system/init").read_text().partition("\nmount ")[0]
    script = f"poweroff() {{ return 1; }}\n{definition}\nfalse || abort_boot 'set itself up'\necho continued"
    result = subprocess.run(["sh", "-c", script], capture_output=True, text=True, timeout=30)
    assert (result.returncode, result.stdout) == (1, "rtpart guest: cannot set itself up\n")


@needs_namespaces
@pytest.mark.parametrize(
    ("carrier_time", "lock_time", "expected_elapsed", "timeout_count"), [(4, 7, 7, 0), (4, 99, 9, 1), (99, 99, 16, 2)]
)
def test_tune_waits_for_the_carrier_and_then_the_lock_after_installing_gates(
    carrier_time, lock_time, expected_elapsed, timeout_count
):
    environment = {"PATH": "/usr/bin:/bin", "CARRIER_TIME": str(carrier_time), "LOCK_TIME": str(lock_time)}
    command = ["unshare", "--mount", "sh", "-c", TUNE, get_shipped_path("guest/system/rtpart-tune")]
    *timeouts, elapsed = subprocess.check_output(command, env=environment, text=True, timeout=30).splitlines()
    assert (int(elapsed), len(timeouts)) == (expected_elapsed, timeout_count)
