"""Converting exceptions to findings, so that a rollback, an audit or the monitor continues after a failed step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from partitioner.model.finding import CheckFailed, Failure, Finding, make_error


class SettingError(OSError):
    """rtpart itself, not the operating system, found that a setting cannot be read or written."""


def describe_exception(exception: BaseException) -> str:
    """Return the message, prefixed with the type unless it is an OSError or a Failure, whose text is sufficient."""
    if isinstance(exception, OSError | Failure):
        return str(exception)
    return ": ".join(filter(None, (type(exception).__name__, str(exception))))


def make_findings(exception: BaseException, action: str) -> tuple[Finding, ...]:
    """Return the findings for an `exception` that ended `action`, a verb phrase such as "read the clocks"."""
    if isinstance(exception, Failure):
        return exception.findings
    if isinstance(exception, KeyboardInterrupt):
        return (make_error("interrupted", "interrupted", "run the command again"),)
    message = f"cannot {action}: {describe_exception(exception)}"
    if isinstance(exception, OSError):
        return (make_error("os-error", message, "check the system log (journalctl -b), then run the command again"),)
    return (make_error("internal-error", message, "report this message, with the output of `rtpart inspect --json`"),)


@contextmanager
def collect_failure(findings: list[Finding], action: str) -> Iterator[None]:
    """Append any Exception from the body to `findings` instead of propagating it."""
    try:
        yield
    except Exception as exception:
        findings += make_findings(exception, action)


def raise_with_findings(exception: BaseException, findings: Sequence[Finding], action: str) -> NoReturn:
    """Raise `exception` unchanged if the rollback had no `findings`, and otherwise a Failure that reports both."""
    if not findings:
        raise exception
    failure_type = type(exception) if isinstance(exception, Failure) else CheckFailed
    raise failure_type(*dict.fromkeys((*make_findings(exception, action), *findings))) from None


def run_for_all[T](items: Iterable[T], action: Callable[[T], object]) -> None:
    """Call `action` on every item, even after a failure, and then raise the first exception."""
    exceptions = []
    for item in items:
        try:
            action(item)
        except Exception as exception:
            exceptions.append(exception)
    if exceptions:
        raise exceptions[0]
