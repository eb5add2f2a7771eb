import pytest
from jinja2 import UndefinedError
from lxml import html

from partitioner.model.finding import make_warning
from partitioner.report.render.page import _get_environment

TEMPLATE = """{% extends "page.html" %}{% import "parts.html" as parts %}
{% block title %}{{ name }}{% endblock %}
{% block body %}{{ parts.render_findings(found) }}
<p>{{ 1500 | time }} {{ none | time }} {{ 1234 | number }}</p>{% endblock %}
"""


def test_page_escapes_user_text_and_fetches_nothing():
    name = "<script>alert(1)</script> & co"
    page = html.fromstring(
        _get_environment().from_string(TEMPLATE).render(name=name, found=[make_warning("a", name, name)])
    )
    assert page.findtext(".//title") == page.findtext(".//h1") == name
    assert page.find(".//li").text_content().count(name) == 2
    assert page.findtext(".//p") == "1.5 us – 1,234"
    assert page.xpath("//script | //@src | //@href") == ["data:,"]


def test_undefined_template_value_raises():
    with pytest.raises(UndefinedError):
        _get_environment().from_string(TEMPLATE).render(found=[])
