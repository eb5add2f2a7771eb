"""The parts of libvirt XML that contain user data: credentials, storage, hosts, QEMU arguments and notes."""

import re
from collections.abc import Callable, Iterator

lazy from lxml import etree

_ROOT = re.compile(r"\s*(?:<\?xml[^>]*>\s*)?<(?:domain|network)[\s>]")
_RTPART_NAMESPACE = "urn:rtpart:"
# Everything in and below these elements is private, except the attributes in _PUBLIC_ATTRIBUTES.
_PRIVATE_ELEMENTS = frozenset((
    "auth", "backingStore", "bootloader_args", "certificate", "description", "dns", "encryption", "filterref", "host",
    "initarg", "initenv", "launchSecurity", "listen", "metadata", "oemStrings", "seclabel", "secret", "sysinfo",
    "virtualport",
))  # fmt: skip
# The same, except for `address`, which is a PCI or USB address here.
_SOURCE_ELEMENTS = frozenset(("source", "mirror"))
_PRIVATE_ATTRIBUTES = frozenset(("passwd", "password", "username", "listen", "socket", "xauth", "hostname"))
_PUBLIC_ATTRIBUTES = frozenset(
    ("type", "mode", "protocol", "transport", "format", "engine", "model", "startupPolicy", "bridge", "network")
)
_PATH_ELEMENTS = frozenset(("loader", "nvram", "kernel", "initrd", "dtb", "emulator", "table"))
# Numbers, port names, and paths that the system or rtpart has chosen.
_PUBLIC_VALUE = re.compile(
    r"\d{1,5}|yes|no|on|off|-[a-z-]+|(?:en[opsx]|eth|wl)[\w.]*"
    r"|/(?:dev|usr|run/rtpart|var/(?:lib|log)/(?:rtpart|libvirt/qemu))/.*"
)


def find_private_values(text: str) -> Iterator[str]:
    """Yield each private value in `text`, if it is a domain or a network."""
    if (root := _parse_xml(text)) is not None:
        yield from (value for _, _, value in _find_private_nodes(root))


def scrub_xml(text: str, get_placeholder: Callable[[str], str]) -> str:
    """Return `text` with placeholders and without comments, if it is a domain or a network, and otherwise unchanged."""
    if (root := _parse_xml(text)) is None:
        return text
    for element, attribute, value in list(_find_private_nodes(root)):
        if attribute:
            element.set(attribute, get_placeholder(value))
        else:
            element.text = get_placeholder(value)
    return etree.tostring(root, encoding="unicode") + "\n"


def _parse_xml(text: str) -> etree._Element | None:
    if not _ROOT.match(text):
        return None
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        return etree.fromstring(text.strip().encode(), parser)
    except etree.XMLSyntaxError:
        return None


def _find_private_nodes(root: etree._Element) -> Iterator[tuple[etree._Element, str | None, str]]:
    """Yield the element, the attribute's name or None for its text, and the value."""
    for element in root.iter(etree.Element):
        name = etree.QName(element)
        if (name.namespace or "").startswith(_RTPART_NAMESPACE):
            continue
        lineage = {str(node.tag) for node in (element, *element.iterancestors())}
        is_source = bool(lineage & _SOURCE_ELEMENTS) and element.tag != "address"
        is_private = bool(name.namespace or lineage & _PRIVATE_ELEMENTS) or is_source
        for attribute, value in element.items():
            is_field_name = element.tag == "entry" and attribute == "name"
            is_public = attribute in _PUBLIC_ATTRIBUTES or is_field_name or _PUBLIC_VALUE.fullmatch(value)
            is_candidate = is_private or value.startswith("/")
            if value and (attribute in _PRIVATE_ATTRIBUTES or (is_candidate and not is_public)):
                yield element, str(attribute), value
        text = (element.text or "").strip()
        if text and (is_private or (element.tag in _PATH_ELEMENTS and not _PUBLIC_VALUE.fullmatch(text))):
            yield element, None, text
