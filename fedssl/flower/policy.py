"""A site's policy, `site.toml`: where its images are, and what it lets a run do with them.

A run states what it asks in its terms (`Terms`), which may bring a bundle of the user's own Python
modules. Masking means secure aggregation, under which the server sees only a sum over sites.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from fedssl.errors import UsageError
from fedssl.exchange.query import Kind
from fedssl.flower.allowed_flags import is_never_sent, needing_approval
from fedssl.flower.terms import Terms
from fedssl.options.layers import Layer
from fedssl.options.limits import Range
from fedssl.options.sections import filled
from fedssl.options.user_code import is_import_path
from fedssl.run.roles import ROLES
from fedssl.runtime.text import printable
from fedssl.version import __version__

# These flags may name a function of the user's.
_FUNCTION_FLAGS = ("encoder", "views.transform")


class Refusal(UsageError):
    """Raised when a site declines a message. The server gets its text, which must name no file."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The settings of one site, and its objections to what a run asks of it.

    Each method whose name has `against` yields the reasons to refuse, and none if all is well.

    Attributes:
        source: Where the site's images are.
        name: The site's name, which fixes its place among the clients; by default the source's.
        server: The server's host and port.
        root: The folder for the site's decoded images, state, ledgers and log.
        results: The folder in which a run with labels leaves the classifier and the site's scores.
        tables: The site's tables of labels.
        proxy: As `--data.proxy`.
        encoding: As `--data.encoding`.
        group: What one patient is at this site, as `--data.group`. It replaces the run's choice.
        accelerator: As `--accelerator`.
        labels: Whether its images and labels join the classifier's sums and scores.
        own_row: Whether it sends its row of `sites.csv`, which is never masked. By default it does
            only in a run without secure aggregation.
        masking: Whether it answers only under secure aggregation.
        fewest_sites: The fewest sites whose sum the server may unmask.
        fewest_for_moments: The same for a sum with its mean embedding, for user verification.
        queries: The kinds of query that it answers.
        approved: The hashes of bundles and of settings, the import paths of installed code, and the
            texts as FLAG=VALUE, that a run may use.
        approve_runs: Whether the hash of each run's settings must be in `approved`.
    """

    source: str
    name: str = ""
    server: str = ""
    root: str = "~/.cache/fedssl"
    results: str = "results"
    tables: tuple[str, ...] = ()
    proxy: str | None = None
    encoding: str | None = None
    group: str | None = None
    accelerator: str = "auto"
    labels: bool = True
    own_row: bool | None = None
    masking: bool = True
    fewest_sites: Annotated[int, Range(at_least=3, at_most=25)] = 3
    fewest_for_moments: Annotated[int, Range(at_least=1, at_most=25)] = 10
    queries: tuple[Kind, ...] = ("training", "statistics", "classifier")
    approved: tuple[str, ...] = ()
    approve_runs: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Policy":
        """Returns the policy with these entries of `site.toml`, and refuses any that is wrong."""
        return filled(cls, settings, "site.toml")

    @property
    def site(self) -> str:
        """The site's name."""
        return self.name or Path(self.source).expanduser().absolute().name

    @property
    def flags(self) -> Layer:
        """The flags that the site chooses, which replace any of the run's."""
        keys = "source", "root", "proxy", "encoding", "group"
        own = {f"data.{key}": getattr(self, key) for key in keys}
        own["data.labels"] = json.dumps(self.tables) if self.tables else None
        return {flag: text for flag, text in own.items() if text} | {
            "accelerator": self.accelerator
        }

    def file(self, folder: str, suffix: str) -> Path:
        """Returns `root/folder/SITEsuffix`. It has the site's name, as sites may share a root."""
        name = quote(self.site, safe="", errors="surrogateescape")
        return Path(self.root).expanduser() / folder / f"{name}{suffix}"

    def objections(self, terms: Terms) -> Iterator[str]:
        """Yields each reason to refuse the run, with its remedy, and opens or imports nothing."""
        if terms.version != __version__:
            yield f"it has fedssl {__version__}, and the server {terms.version}: install the same"
        yield from self._against_flags(terms.flags)
        yield from self._against_code(terms)
        if terms.flags.get("secure_aggregation") != "true":
            yield from self.against_plain_answers()
        for kind in terms.queries:
            yield from self.against_query(kind)
        if terms.sites_in_moments is not None:
            yield from self.against_moments_over(terms.sites_in_moments)
        yield from self._against_settings(terms)

    def against_plain_answers(self) -> Iterator[str]:
        """Yields an objection if the site answers only under secure aggregation."""
        if self.masking:
            yield "the run asks for answers without masks; masking = false would allow that"

    def against_query(self, kind: str) -> Iterator[str]:
        if kind not in self.queries:
            yield f"the run puts {kind} queries; adding that to queries would allow it"

    def against_sum_of(self, sites: int) -> Iterator[str]:
        """Yields an objection if the site does not let a sum over so few sites be unmasked."""
        if sites < self.fewest_sites:
            yield (
                f"the run would open a sum over {sites} sites, and fewest_sites is "
                f"{self.fewest_sites}: lower that, or raise --secure_threshold"
            )

    def against_moments_over(self, sites: int) -> Iterator[str]:
        """Yields an objection if a sum over so few sites could reveal the site's mean embedding."""
        if sites < self.fewest_for_moments:
            shown = "by itself" if sites == 1 else f"in a sum over as few as {sites} sites"
            yield (
                f"user verification would show the site's mean embedding {shown}: give "
                f"--method.user_verification 0, or mask sums of {self.fewest_for_moments} sites "
                f"with --secure_threshold, or set fewest_for_moments = {sites} in site.toml"
            )

    def _against_settings(self, terms: Terms) -> Iterator[str]:
        """Yields an objection if the site approves each run, and has not approved this one."""
        # A run without a --data.range gets one after its start, from the sites' own images.
        at_start = replace(terms, flags=terms.flags | {"data.range": "null"})
        is_approved = {terms.settings_hash, at_start.settings_hash} & set(self.approved)
        if self.approve_runs and not is_approved:
            yield (
                "the run's settings are not approved; read them with review.sh, and add "
                f'"{terms.settings_hash}" to approved'
            )

    def _against_flags(self, flags: Layer) -> Iterator[str]:
        """Yields an objection to each flag that is the site's to choose, or could name a file."""
        for flag in (flag for flag in flags if is_never_sent(flag)):
            yield f"the run sets --{flag}, which only a site may choose"
        for flag, entry in needing_approval(flags).items():
            if entry in self.approved or is_never_sent(flag):
                continue
            if flag in _FUNCTION_FLAGS and is_import_path(flags[flag]):
                continue  # it names code, which is judged with the classes
            if flag == "encoder":
                yield (
                    "the run's --encoder is no architecture that the site knows by name: give one "
                    "such as resnet18, or timm/NAME with timm installed at the site"
                )
            else:
                yield (
                    f"the run gives --{flag} a text that could name a file; adding "
                    f"{json.dumps(entry, ensure_ascii=False)} to approved would allow that"
                )

    def _against_code(self, terms: Terms) -> Iterator[str]:
        """Yields an objection to each piece of code that the run names and is not approved."""
        if terms.bundle and terms.bundle_hash not in self.approved:
            yield (
                "the run brings a bundle of code that is not approved; read it with review.sh, and "
                f'add "{terms.bundle_hash}" to approved'
            )
        functions = [flag for flag in _FUNCTION_FLAGS if is_import_path(terms.flags.get(flag, ""))]
        for role in [*sorted(ROLES.keys() & terms.flags.keys()), *functions]:
            module = (name := terms.flags[role]).rpartition(".")[0].replace(".", "/")
            is_bundled = {f"{module}.py", f"{module}/__init__.py"} & terms.bundle.keys()
            if "." in name and not is_bundled and name not in self.approved:
                yield (
                    f"the run names the code {name} as --{role}; adding it to approved would "
                    "allow that"
                )


def refuse(objections: Iterator[str]) -> None:
    """Raises a `Refusal` with the first of the objections, if there is any."""
    for objection in objections:
        raise Refusal(printable(objection))
