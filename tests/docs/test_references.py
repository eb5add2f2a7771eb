"""The key references of specs, scenarios and experiments are generated from their schemas."""

import json

import pytest

from partitioner.system.paths import get_shipped_path
from tests.support.manual import assert_generated


def load_schema(name):
    return json.loads(get_shipped_path(f"schemas/{name}.json").read_bytes())


def resolve_reference(schema, root):
    return root["$defs"][schema["$ref"].split("/")[-1]] | schema if "$ref" in schema else schema


def format_value(value):
    return f"`{json.dumps(value, ensure_ascii=False)}`"


def format_title(key_path):
    if key_path.endswith("[]"):
        return f"`[[{key_path[:-2]}]]`"
    return f"`[{key_path.replace('[]', '')}]`" if key_path else "Top level"


def render_row(key, schema, values, is_required):
    label = f"**`{key}`**" if is_required else f"`{key}`"
    default = format_value(schema["default"]) if "default" in schema else ""
    return f"| {label} | {values} | {default} | {schema['description']} |"


def render_table(rows):
    return "\n".join(["| Key | Values or examples | Default | Meaning |", "|---|---|---|---|", *rows])


def render_sections(schema, root, key_path="", heading_prefix="##"):
    """Return the section of the table at `key_path`, followed by those of its nested tables."""
    rows, nested_sections = [], []
    for key, unresolved in schema["properties"].items():
        entry, entry_path = resolve_reference(unresolved, root), f"{key_path}.{key}".lstrip(".")
        element = entry.get("additionalProperties") or entry.get("items")
        element = resolve_reference(element, root) if isinstance(element, dict) else {}
        if "properties" in entry:
            nested_sections += render_sections(entry, root, entry_path, heading_prefix)
        elif "properties" in element:
            element_path = entry_path + ("[]" if "items" in entry else ".NAME")
            element = element | {"description": entry.get("description", "")}
            nested_sections += render_sections(element, root, element_path, heading_prefix)
        else:
            choices = entry.get("enum") or element.get("enum") or entry.get("examples", ())
            values = ", ".join(map(format_value, choices)) or entry.get("type", "")
            rows.append(render_row(key, entry, values, key in schema.get("required", ())))
    paragraphs = [f"{heading_prefix} {format_title(key_path)}", schema.get("description"), rows and render_table(rows)]
    return ["\n\n".join(filter(None, paragraphs)) + "\n", *nested_sections]


def test_spec_page_matches_the_schema():
    schema = load_schema("spec")
    assert_generated("spec.md", "## Top level", render_sections(schema, schema))


@pytest.mark.parametrize("name", ["scenario", "experiment"])
def test_key_reference_matches_the_schema(name):
    schema = load_schema(name)
    introduction = (
        f"## Keys\n\nThese tables are generated from [schemas/{name}.json](../schemas/{name}.json), "
        "so their examples are JSON.\nBold keys are required.\n"
    )
    assert_generated(f"{name}s.md", "## Keys", [introduction, *render_sections(schema, schema, heading_prefix="###")])
