"""One table of a schema-checked spec, which collects the errors that the schema cannot detect."""

import re
import unicodedata
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from partitioner.model.finding import Finding, make_error, suggest_name
from partitioner.model.finding_codes import FindingCode
from partitioner.system.inputs import locate_file

CODE: FindingCode = "spec-invalid"


def normalise_label(text: str) -> str:
    """Normalise Unicode in `text`, so that an equivalent spelling does not redefine a domain."""
    return unicodedata.normalize("NFC", re.sub("[\xa0\u202f]", " ", text))


class Table:
    def __init__(self, data: dict[str, Any], source: Path, findings: list[Finding], key_prefix: str = "") -> None:
        self.data = data
        self.source = source
        self.findings = findings
        self._key_prefix = key_prefix

    def get_table(self, key: str) -> Table:
        return Table(self.data.get(key, {}), self.source, self.findings, f"{self._key_prefix}{key}.")

    def get_tables(self, key: str) -> dict[str, Table]:
        """Return the named tables under `key`, sorted by name."""
        parent = self.get_table(key)
        return {name: parent.get_table(name) for name in sorted(parent.data)}

    def get_table_list(self, key: str) -> list[Table]:
        """Return the tables in the list under `key`."""
        listed = enumerate(self.data.get(key, ()))
        return [Table(data, self.source, self.findings, f"{self._key_prefix}{key}[{index}].") for index, data in listed]

    def select_keys(self, *keys: str) -> dict[str, Any]:
        return {key: self.data[key] for key in keys if key in self.data}

    def refuse_key(self, key: str, reason: str, remedy: str) -> None:
        self.findings.append(make_error(CODE, f"{self.source}: {self._key_prefix}{key}: {reason}", remedy))

    def check_vms(self, key: str, vms: Collection[str]) -> None:
        for name in self.get_list(key):
            if name not in vms:
                self.refuse_key(key, f"there is no [vm.{name}]", suggest_name(name, vms))

    def parse_value[T](self, key: str, parse: Callable[[str], T]) -> T | None:
        """Return the value of `key`, converted by `parse`. None if it is absent or invalid."""
        try:
            return parse(self.data[key]) if key in self.data else None
        except ValueError as exception:
            self.refuse_key(key, str(exception), f"correct `{key}`")
            return None

    def get_path(self, key: str) -> Path | None:
        return next(iter(self.get_paths(key)), None)

    def get_paths(self, key: str) -> list[Path]:
        """Return the paths under `key`. A relative path starts at the spec's directory."""
        paths = []
        for name in self.get_list(key):
            paths.append(locate_file(self.source.resolve().parent, name))
            if name.startswith("~/"):
                self.refuse_key(key, "`~` is a different directory under sudo", "write an absolute path")
            elif re.search("[\0-\x1f\ud800-\udfff]", str(paths[-1])):
                self.refuse_key(
                    key,
                    f"libvirt does not accept the path {str(paths[-1])!r}",
                    "rename the directory, using printable UTF-8",
                )
        return paths

    def get_list(self, key: str) -> list[str]:
        """Return the list under `key`. A single string counts as a list with one item."""
        value = self.data.get(key, [])
        return [value] if isinstance(value, str) else value

    def get_cpu_list(self) -> str | None:
        """Return `cpus` as a CPU list string, whether it is a string, a number or a list."""
        if "cpus" not in self.data:
            return None
        if "cores" in self.data:
            self.refuse_key("cpus", "`cores` is set too", "keep one of the two")
        cpus = self.data["cpus"]
        return ",".join(map(str, cpus)) if isinstance(cpus, list) else str(cpus)
