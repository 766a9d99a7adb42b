"""Loads the templates of the HTML pages. Each escapes all text, and `head.html` bars any
download."""

import jinja2


def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("fedssl.reporting", "")
    return jinja2.Environment(loader=loader, autoescape=True).get_template(name)
