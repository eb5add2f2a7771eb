"""The Python names that the manual documents, or that the API's results expose. A program may depend on each."""

import inspect
from typing import get_args, get_type_hints

from msgspec import Struct

from partitioner import api
from tests.support.data import PROJECT


def collect_structs(annotation, structs):
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        if annotation not in structs:
            structs.add(annotation)
            for field_type in get_type_hints(annotation).values():
                collect_structs(field_type, structs)
    else:
        for argument in (*get_args(annotation), *filter(None, [getattr(annotation, "__value__", None)])):
            collect_structs(argument, structs)


def list_published_names():
    """Return one line for each name of `api`, with its parameters, and for the fields of each reachable Struct."""
    lines, structs = set(), set()
    for name in api.__all__:
        member = getattr(api, name)
        collect_structs(member, structs)
        parameters = inspect.signature(member).parameters if inspect.isfunction(member) else ()
        lines |= {f"api.{name}", *(f"api.{name}({parameter})" for parameter in parameters)}
    return lines | {f"{struct.__name__}.{field}" for struct in structs for field in struct.__struct_fields__}


def test_no_published_name_was_removed():
    published = (PROJECT / "tests/golden/published-names.txt").read_text().split()
    assert sorted(set(published) - list_published_names()) == []
