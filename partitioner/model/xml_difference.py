"""Comparing two domain XML trees, regardless of element order and of how numbers are spelled."""

import re
from collections.abc import Iterable, Iterator

from lxml import etree

from partitioner.model.xml import Element, make_element, parse_number, select_elements

# Labels, and state that libvirt updates in a definition by itself.
_IGNORED_ELEMENTS = ("metadata", "title", "description", "genid", "backingStore", "profile")
_IGNORED_ATTRIBUTES = ("multifunction", "tray", "adjustment", "passwd", "passwdValidTo")
# libvirt adds these for a device, a firmware or a default CPU that needs them.
_IMPLICIT_ELEMENTS = ("devices/controller", "features/smm", "cpu/model")
_ORDERED_ELEMENTS = ("arg", "boot")
_HEX_IDENTIFIER = re.compile(r"[0-9a-fA-F]+([:-][0-9a-fA-F]{2,}){4,}")
_MAX_SHOWN_LENGTH = 300


def compare_domains(expected: Element, found: Element) -> list[str]:
    """Describe each difference. Both trees must have been formatted by the same version of libvirt."""
    return list(_compare_elements(expected, found, "", allow_defaults=False))


def compare_sections(expected: Element, found: Element, paths: Iterable[str]) -> list[str]:
    """Describe each difference in the elements at `paths`. `found` may have further attributes, which are defaults."""
    differences: list[str] = []
    for path in paths:
        parent, tag = path.split("/") if "/" in path and not path.startswith("{") else ("", path)
        expected_elements, found_elements = (
            domain.findall(path) or [make_element(tag)] for domain in (expected, found)
        )
        differences += _compare_siblings(expected_elements, found_elements, parent, allow_defaults=True)
    return differences


def _compare_elements(expected: Element, found: Element, path: str, allow_defaults: bool) -> Iterator[str]:
    names = [*expected.keys(), *(() if allow_defaults else found.keys())]
    for name in dict.fromkeys(names):
        if name not in _IGNORED_ATTRIBUTES and _normalise_value(expected.get(name)) != _normalise_value(
            found.get(name)
        ):
            yield _describe_values(f"{path}/@{name}", expected.get(name), found.get(name))
    if _normalise_value(expected.text) != _normalise_value(found.text):
        yield _describe_values(path, expected.text, found.text)
    children = select_elements(expected, "*"), select_elements(found, "*")
    for tag in dict.fromkeys(child.tag for siblings in children for child in siblings):
        expected_children, found_children = ([child for child in group if child.tag == tag] for group in children)
        yield from _compare_siblings(expected_children, found_children, path, allow_defaults)


def _compare_siblings(
    expected: list[Element], found: list[Element], parent: str, allow_defaults: bool
) -> Iterator[str]:
    """All elements have the same tag. Equal ones are paired first, and the rest in document order."""
    tag = etree.QName((expected or found)[0]).localname
    if tag in _IGNORED_ELEMENTS:
        return
    path, found, unmatched = f"{parent}/{tag}".lstrip("/"), list(found), list(expected)
    for element in () if tag in _ORDERED_ELEMENTS else expected:
        equal = (other for other in found if not any(_compare_elements(element, other, path, allow_defaults)))
        if (match := next(equal, None)) is not None:
            found.remove(match)
            unmatched.remove(element)
    for element, other in zip(unmatched, found, strict=False):
        yield from _compare_elements(element, other, path, allow_defaults)
    # libvirt drops an empty <model> from <cpu>.
    missing = (element for element in unmatched[len(found) :] if path != "cpu/model" or element.text)
    yield from (f"{path}: missing {_describe_element(element)}" for element in missing)
    if path not in _IMPLICIT_ELEMENTS:
        yield from (f"{path}: unexpected {_describe_element(element)}" for element in found[len(unmatched) :])


def _normalise_value(value: str | None) -> str | int:
    text = (value or "").strip()
    if _HEX_IDENTIFIER.fullmatch(text):
        return text.lower()
    return text if (number := parse_number(text)) is None else number


def _describe_values(path: str, expected: str | None, found: str | None) -> str:
    expected, found = ((value or "").strip()[:_MAX_SHOWN_LENGTH] or "nothing" for value in (expected, found))
    return f"{path}: expected {expected}, found {found}"


def _describe_element(element: Element) -> str:
    attributes = "".join(f" {name}='{value}'" for name, value in element.items() if name not in _IGNORED_ATTRIBUTES)
    content = (element.text or "").strip() + "".join(map(_describe_element, select_elements(element, "*")))
    tag = etree.QName(element).localname
    return (f"<{tag}{attributes}>{content}</{tag}>" if content else f"<{tag}{attributes}/>")[:_MAX_SHOWN_LENGTH]
