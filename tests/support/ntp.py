"""The step that a user takes on a default Debian host before applying a spec with `ptp`."""

from tests.support.lab import run_rtpart


def follow_ntp_remedy(host, spec_path):
    """Assert that planning `spec_path` is refused because of systemd-timesyncd, and run the remedy as printed."""
    findings = run_rtpart(host, f"plan {spec_path}", code=2)["findings"]
    (refusal,) = (finding for finding in findings if finding["severity"] == "error")
    assert (refusal["code"], "systemd-timesyncd" in refusal["message"]) == ("clock-has-two-owners", True)
    host.check_command(refusal["remedy"])
