"""The HTML pages. All escape what they are given, and `head.html` lets none load anything."""

import jinja2


def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("fedssl.reporting", "")
    return jinja2.Environment(loader=loader, autoescape=True).get_template(name)
