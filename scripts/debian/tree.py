"""Writing into a package's file tree."""

from pathlib import Path


def write_file(path: Path, data: bytes) -> None:
    """Create `path` and its parents. Scripts and ELF programs become executable."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    path.chmod(0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644)
