"""libvirt domain XML as a tree."""

from functools import lru_cache

from lxml import etree

Element = etree._Element

RTPART_NAMESPACE = "urn:rtpart:1"
QEMU = "http://libvirt.org/schemas/domain/qemu/1.0"
MARK = f"metadata/{{{RTPART_NAMESPACE}}}partition"
_compile_xpath = lru_cache(etree.XPath)


def parse_domain(text: str) -> Element:
    """Parse `text`. Raises ValueError unless it is a well-formed <domain>."""
    parser = etree.XMLParser(remove_blank_text=True, resolve_entities=False, encoding="utf-8")
    try:
        domain = etree.fromstring(text.lstrip().encode(), parser)
    except etree.XMLSyntaxError as exception:
        raise ValueError(exception.msg) from None
    if domain.getroottree().docinfo.internalDTD is not None:
        raise ValueError("libvirt XML must not have a DOCTYPE")
    if domain.tag != "domain":
        raise ValueError(f"the root element is <{domain.tag!s}>, not <domain>")
    return domain


def format_domain(domain: Element) -> str:
    etree.indent(domain)
    return etree.tostring(domain, encoding="unicode") + "\n"


def make_element(tag: str, /, **attributes: object) -> Element:
    return etree.Element(tag, {name: str(value) for name, value in attributes.items()})


def add_element(parent: Element, tag: str, text: object = None, /, **attributes: object) -> Element:
    child = etree.SubElement(parent, tag, {name: str(value) for name, value in attributes.items()})
    child.text = None if text is None else str(text)
    return child


def ensure_element(parent: Element, path: str) -> Element:
    """Return the element at `path` under `parent`, and create it if it is absent."""
    for tag in path.split("/"):
        child = parent.find(tag)
        parent = add_element(parent, tag) if child is None else child
    return parent


def remove_elements(root: Element, path: str) -> list[Element]:
    """Remove and return the elements under `root` that match `path`."""
    found = root.findall(path)
    for element in found:
        parent = element.getparent()
        assert parent is not None
        parent.remove(element)
    return found


def select_elements(root: Element, xpath: str) -> list[Element]:
    found = _compile_xpath(xpath)(root)
    assert isinstance(found, list)
    return [element for element in found if isinstance(element, Element)]


def get_attribute(element: Element, path: str, name: str) -> str | None:
    found = element.find(path)
    return None if found is None else found.get(name)


def parse_number(text: str) -> int | None:
    """Parse `text` as libvirt does, with C's prefixes for octal and hexadecimal. None if it is not a number."""
    try:
        return int(text, 8 if text.isdecimal() and text[0] == "0" else 0)
    except ValueError:
        return None


def add_qemu_arguments(domain: Element, *arguments: str) -> None:
    command_line = domain.find(f"{{{QEMU}}}commandline")
    if command_line is None:
        command_line = etree.SubElement(domain, f"{{{QEMU}}}commandline", nsmap={"qemu": QEMU})
    for argument in arguments:
        add_element(command_line, f"{{{QEMU}}}arg", value=argument)
