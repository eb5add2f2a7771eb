"""Reads that interrupt a CPU. Each result is saved for this boot, and reused while that CPU must not be interrupted."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from partitioner.machine.cpufreq import list_interrupting_files
from partitioner.model.cpus import Cpus
from partitioner.model.failures import SettingError
from partitioner.model.finding import Finding, make_warning
from partitioner.model.setting import Checked
from partitioner.system.host import System
from partitioner.system.paths import RUN

_READINGS_DIRECTORY = f"{RUN}/readings"
MAX_AGE_S = 24 * 3600


def save_reading(system: System, name: str, value: Any) -> None:
    path = system.resolve_path(f"{_READINGS_DIRECTORY}/{name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Concurrent audits share the lock, so each needs a unique temporary file. /run needs no fsync.
    temporary_path = path.with_name(f".{name}.{time.monotonic_ns()}")
    temporary_path.write_bytes(msgspec.json.encode([value, _read_boot_time()]))
    temporary_path.replace(path)


def load_reading(system: System, name: str) -> tuple[Any, float] | None:
    """Return the saved value of `name` and its age in seconds, or None."""
    if not (data := system.read_bytes(f"{_READINGS_DIRECTORY}/{name}")):
        return None
    value, read_time = msgspec.json.decode(data)
    return value, round(_read_boot_time() - read_time, 1)


def delete_reading(system: System, name: str) -> None:
    system.resolve_path(f"{_READINGS_DIRECTORY}/{name}").unlink(missing_ok=True)


def read_or_load(system: System, name: str, read: Callable[[], Any], is_cpu_excluded: bool) -> tuple[Any, float | None]:
    """Call `read` and save its result; or, if `is_cpu_excluded`, return the saved value and its age."""
    if not is_cpu_excluded:
        save_reading(system, name, value := read())
        return value, None
    if reading := load_reading(system, name):
        return reading
    raise SettingError(
        "it has not been read in this boot, and only `rtpart audit --deep` may interrupt a real-time CPU"
    )


def check_reading_ages(results: Iterable[Checked]) -> list[Finding]:
    """Return one warning that names every result whose saved reading is older than `MAX_AGE_S`."""
    ages = {result.key: result.age_s for result in results if result.age_s and result.age_s > MAX_AGE_S}
    if not ages:
        return []
    message = (
        f"{', '.join(ages)}: last read {max(ages.values()) / 3600:.0f} h ago (maximum age: {MAX_AGE_S // 3600} h), "
        "so a change since then is not detected"
    )
    return [
        make_warning("reading-stale", message, "run `rtpart audit --deep`, which briefly interrupts each real-time CPU")
    ]


def save_facts(system: System, cpus: Cpus) -> None:
    """Save, once per boot, the files that a later probe could read only by interrupting `cpus`."""
    saved = load_facts(system)
    paths = (path for cpu in cpus for path in list_interrupting_files(cpu) if path not in saved and system.exists(path))
    if new_facts := {path: system.read_text(path) for path in paths}:
        save_reading(system, "facts", saved | new_facts)


def load_facts(system: System) -> dict[str, str | None]:
    """Return the content of each saved file, by path."""
    reading = load_reading(system, "facts")
    return dict(reading[0]) if reading else {}


def _read_boot_time() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
