"""Replaces private values in a run's documents. Each value gets one placeholder, in every document."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any
lazy import ipaddress

from partitioner.runs.private_xml import find_private_values, scrub_xml

_HEX = "[0-9a-f]"
_PATH_PART = r"""[^\s"'<>/]+"""
# Each pattern and its placeholder format. A placeholder keeps the value's syntax, so every file stays valid.
_IDENTIFIERS = frozendict(
    {
        rf"\b{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}\b": "00000000-0000-4000-8000-{:012}",
        rf"\b{_HEX}{{32}}\b": "{:032}",
        rf"(?<![0-9a-f])(?:{_HEX}{{2}}:){{5}}{_HEX}{{2}}\b": "02:00:00:00:{1:02x}:{2:02x}",
        rf"(?<=enx|wlx){_HEX}{{12}}\b": "0200000{:05}",
        rf"\b{_HEX}{{6}}\.{_HEX}{{4}}\.{_HEX}{{6}}\b": "020000.fffe.{:06}",
        r"(?:(?<=<serial>)|(?<=<wwn>))[^<\s][^<]*": "serial-{}",
        r"""(?:(?<=name=["']serial["']>)|(?<=name=["']asset["']>))[^<]+""": "serial-{}",
        r"""(?:(?<=/by-id/)|(?<=/by-label/)|(?<=serial=))[^\s"'<>,]+""": "serial-{}",
        # Files for a guest, in base64, contain its addresses.
        r'(?<=<entry name="opt/)[^>]*>[^<]*': 'removed-{}">',
        r"""(?<=passwd=")[^"]+""": "removed-{}",
        r"""(?:(?<=password=)|(?<=passwd=)|(?<=passphrase=)|(?<=secret=)|(?<=token=))[^\s"'<>,&]+""": "removed-{}",
        r"""(?<=://)[^\s"'<>/]+(?=[/\s"'<]|$)(?<!libvirt\.org)""": "removed-{}",
        rf"(?:(?<=/home/)|(?<=/media/)){_PATH_PART}": "user-{}",
    }
)
_IP_ADDRESS = re.compile(
    r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\w|\.\d|-[a-z])|(?<![\w:])[0-9a-f]{0,4}(?::[0-9a-f]{0,4}){2,7}(?![\w:])",
    re.IGNORECASE,
)
_SECRET_KEYS = re.compile(r"(?:^|_)(identity|serial|hostname|host_name|load_command|task)$")
_VERSION_KEYS = re.compile(r"(?:^|_)(kernel|release|version|microcode|firmware|brand|processor|tools?|platform)$")
# These keys have enumerated values, which must be preserved even if a host is named `vm` or `host`.
_ENUM_KEYS = frozenset(
    ("placement", "state", "kind", "role", "resource", "phase", "wake", "policy", "severity", "code", "method", "load")
)
_NAMED_BY_USERS = frozenset(("vms", "nics", "tasks", "interrupts", "arms", "clocks"))
# Parts of a version that vendors choose. Any other part may be a host name that a local build has added.
_VENDOR_TOKEN = re.compile(r"[a-z]+|[\d.]+|(?:amd|arm|aarch|x|i|rt|rc|deb|bpo|el|fc)\d+", re.IGNORECASE)
# Firmware often reports "0" as a serial number, and replacing every zero would corrupt the documents.
_MIN_GLOBAL_LENGTH = 5


class Scrubber:
    def __init__(self, documents: Iterable[Any]) -> None:
        self._placeholders: dict[str, str] = {}
        self._cleaned: dict[tuple[str, bool], str] = {}
        self._secrets: dict[str, str] = {}
        self._tokens: dict[str, str] = {}
        self._protected: set[str] = set()
        self.vm_names: set[str] = set()
        for document in documents:
            self._scan_value(document, "", is_version=False)
        protected_text = "\n".join(self._protected | self.vm_names)
        self.ambiguous_tokens = sorted(
            token for token in self._tokens if _compile_tokens([token]).search(protected_text)
        )
        """Private values that are also a VM's name, or part of a version or of a key. They stay in those."""
        self._pattern = _compile_tokens(self._tokens.keys() - set(self.ambiguous_tokens))

    def scrub_data(self, value: Any, key: str = "", is_version: bool = False) -> Any:
        is_version = is_version or bool(_VERSION_KEYS.search(key))
        if isinstance(value, dict):
            rename = self.scrub_text if key in _NAMED_BY_USERS else self._replace_identifiers
            return {rename(name): self.scrub_data(item, name, is_version) for name, item in value.items()}
        if isinstance(value, list):
            return [self.scrub_data(item, key, is_version) for item in value]
        if not isinstance(value, str) or not value or key in _ENUM_KEYS:
            return value
        return self._secrets[value] if _SECRET_KEYS.search(key) else self.scrub_text(value, is_version)

    def scrub_text(self, text: str, is_version: bool = False) -> str:
        if (text, is_version) not in self._cleaned:
            clean = scrub_xml(text, self._secrets.__getitem__)
            clean = self._replace_identifiers(self._pattern.sub(self._replace_token, clean))
            # A version may have the form of an IPv4 address.
            self._cleaned[text, is_version] = clean if is_version else _IP_ADDRESS.sub(self._replace_address, clean)
        return self._cleaned[text, is_version]

    def _scan_value(self, value: Any, key: str, is_version: bool) -> None:
        is_version = is_version or bool(_VERSION_KEYS.search(key))
        if isinstance(value, dict):
            if key == "vms":
                self.vm_names.update(value)
            elif key not in _NAMED_BY_USERS:
                self._protected.update(value)
            for name, item in value.items():
                self._scan_value(item, name, is_version)
        elif isinstance(value, list):
            for item in value:
                self._scan_value(item, key, is_version)
        elif isinstance(value, str) and value:
            self._scan_text(value, key, is_version)

    def _scan_text(self, text: str, key: str, is_version: bool) -> None:
        if secret := _SECRET_KEYS.search(key):
            if secret[1].startswith("host"):
                self._add_secret(text, "box", (text, text.partition(".")[0] or text))
            else:
                self._add_secret(text, secret[1] if secret[1] in ("identity", "serial") else "removed")
        elif key == "vm":
            self.vm_names.add(text)
        elif is_version:
            self._protected.update(filter(_VENDOR_TOKEN.fullmatch, re.findall(r"[A-Za-z0-9.]+", text)))
        elif key in _ENUM_KEYS or (key == "key" and text.startswith(("/sys/", "/proc/", "cmdline:", "kernel:"))):
            self._protected.add(text)
        else:
            for private_value in find_private_values(text):
                self._add_secret(private_value, "removed")

    def _add_secret(self, secret: str, label: str, tokens: Iterable[str] | None = None) -> None:
        """Register `secret`. `tokens` are replaced wherever they occur; the default is `secret`, unless it is short."""
        placeholder = self._tokens.get(secret.lower()) or f"{label}-{len(self._secrets) + 1}"
        placeholder = self._secrets.setdefault(secret, placeholder)
        for token in tokens or ([secret] if len(secret) >= _MIN_GLOBAL_LENGTH else []):
            self._tokens.setdefault(token.lower(), placeholder)

    def _replace_token(self, match: re.Match[str]) -> str:
        return self._tokens.get(match[0].lower(), "removed")

    def _replace_identifiers(self, text: str) -> str:
        """Replace UUIDs, MAC addresses and similar identifiers. No schema key matches them, so `text` may be a key."""
        for pattern, form in _COMPILED_IDENTIFIERS:
            text = pattern.sub(partial(self._get_placeholder, form), text)
        return text

    def _replace_address(self, match: re.Match[str]) -> str:
        try:
            address = ipaddress.ip_address(match[0])
        except ValueError:
            return match[0]
        if address.is_loopback or address.is_unspecified or match[0].startswith("255."):
            return match[0]
        return self._get_placeholder("198.18.{1}.{2}" if address.version == 4 else "2001:db8::{0:x}", match)

    def _get_placeholder(self, form: str, match: re.Match[str]) -> str:
        number = len(self._placeholders) + 1
        return self._placeholders.setdefault(match[0].lower(), form.format(number, *divmod(number, 256)))


_COMPILED_IDENTIFIERS = [(re.compile(pattern, re.IGNORECASE), form) for pattern, form in _IDENTIFIERS.items()]


def _compile_tokens(tokens: Iterable[str]) -> re.Pattern[str]:
    alternatives = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    return re.compile(rf"(?<![a-z0-9])(?:{alternatives or '(?!)'})(?![a-z0-9])", re.IGNORECASE)
