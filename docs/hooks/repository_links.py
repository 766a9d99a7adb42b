"""A MkDocs hook that lets a page link to any file of the repository, such as a config.

Such a link works as it is in a checkout. For the site, the file is copied in as plain text. The
changelog becomes a page.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).parents[2]
_LINK_UPWARDS = re.compile(r"\]\((\.\./[^)#\s]+)")
_CHANGELOG = "changelog.md"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the changelog, and each existing file outside `docs/` that a page links to."""
    linked = {
        _path_in_repository(page, link)
        for page in files.documentation_pages()
        for link in _LINK_UPWARDS.findall(page.content_string)
    }
    for path in sorted(linked - {"CHANGELOG.md"}):
        if not path.startswith("docs/") and (_ROOT / path).is_file():
            content = (_ROOT / path).read_bytes()
            files.append(File.generated(config, _place_in_site(path), content=content))
    changelog = (_ROOT / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "](")
    files.append(File.generated(config, _CHANGELOG, content=changelog))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Points each link that leaves `docs/` at its copy. MkDocs then reports any that is missing."""

    def relinked(link: re.Match[str]) -> str:
        path = _path_in_repository(page.file, link[1])
        if path.startswith("docs/"):
            return link[0]
        folder = posixpath.dirname(page.file.src_uri) or "."
        return f"]({posixpath.relpath(_place_in_site(path), folder)}"

    return _LINK_UPWARDS.sub(relinked, markdown)


def _path_in_repository(page: File, link: str) -> str:
    return posixpath.normpath(posixpath.join("docs", posixpath.dirname(page.src_uri), link))


def _place_in_site(path: str) -> str:
    return _CHANGELOG if path == "CHANGELOG.md" else f"source/{path}.txt"
