"""Running the programs that build images, with a timeout and progress. They terminate when rtpart exits."""

import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from partitioner.model.finding import CannotRun, make_error
from partitioner.model.progress import Progress

HEARTBEAT_S = 15
_CLEANUP_TIMEOUT_S = 60
# Terminates the program and its children when rtpart closes its stdin. A parent-death signal would reach only the
# first process, and would not cross sudo.
_SUPERVISOR = (
    'exec 3<&0 </dev/null; trap : TERM; { read -r _ <&3; kill 0; } >&- 2>&- & "$@"; s=$?; kill $! 2>&-; exit $s'
)


def run_tool(
    description: str,
    argv: Sequence[str | Path],
    *,
    progress: Progress | None = None,
    stdout: IO[bytes] | None = None,
    cwd: Path | None = None,
    sudo: bool = False,
    timeout: float = 300,
    remedy: str = "check the tool's output above and the free disk space, then run the command again",
) -> str:
    """Run `argv` and return its output. `description` names the work, as in "unpacking the root"."""
    supervised = [*(["sudo"] if sudo else []), "setsid", "--wait", "sh", "-c", _SUPERVISOR, "sh", *argv]
    if progress:
        progress(description)
    start_time = time.monotonic()
    with TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(supervised, stdin=subprocess.PIPE, stdout=stdout or log, stderr=log, cwd=cwd)
        try:
            while (remaining_s := start_time + timeout - time.monotonic()) > 0 and not wait_for_exit(
                process, min(remaining_s, HEARTBEAT_S)
            ):
                if progress:
                    progress(f"{description}: {time.monotonic() - start_time:.0f} s")
            exit_code = process.poll()
        finally:
            assert process.stdin
            process.stdin.close()
            wait_for_exit(process, _CLEANUP_TIMEOUT_S)
        log.seek(0)
        output = log.read()
    if exit_code != 0:
        outcome = f"did not end within {timeout:g} s" if exit_code is None else "failed"
        raise CannotRun(make_error("build-failed", f"{description} {outcome}:\n{get_last_lines(output)}", remedy))
    return output


def wait_for_exit(process: subprocess.Popen[bytes], timeout: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout)
    return process.returncode is not None


def get_last_lines(text: str, count: int = 15) -> str:
    return "\n".join(text.strip().splitlines()[-count:])
