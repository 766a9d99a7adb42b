"""Loads the Jinja templates of the HTML pages.

They escape all text, and `head.html` forbids the page to load anything from elsewhere.
"""

from collections.abc import Callable

import jinja2


def template(name: str, finalize: Callable[[object], str] | None = None) -> jinja2.Template:
    """Returns the template in this file. `finalize` gets each value before it is escaped."""
    loader = jinja2.PackageLoader("fedssl.reporting", "")
    return jinja2.Environment(loader=loader, autoescape=True, finalize=finalize).get_template(name)
