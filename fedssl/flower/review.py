"""Describes what a run would ask of a site, for its operator to read before starting it."""

from collections.abc import Iterator
from pathlib import Path

from fedssl.flower.policy import Policy
from fedssl.flower.terms import QUERIES, Terms
from fedssl.runtime.text import printable

_SHOWN = ("method", "encoder", "adapter", "algorithm", "rounds", "eval_every", "data.classes")


def review(policy: Policy, folder: Path) -> tuple[list[str], bool]:
    """Returns the lines of a review of the run's terms, and whether the policy allows them all.

    The terms are those of the run that last called the site, or those that came with the kit in
    `folder` if they are newer. Code that comes with them is copied there to be read, and is not
    run.
    """
    files = filter(Path.exists, [folder / "terms.json", policy.file("terms", ".json")])
    terms = Terms.read(file := max(files, key=lambda file: file.stat().st_mtime))
    lines = [
        f"What the run asks of {policy.site}. All its flags are in {file}.",
        *_describe_queries(terms),
    ]
    lines.append(_describe_groups(policy, terms))
    if terms.bundle:
        terms.unpack_bundle(copies := folder / "bundles" / terms.bundle_hash[:12])
        lines.append(f"It runs code of its own, copied to {copies}: {', '.join(terms.bundle)}")
    else:
        lines.append("It brings no code.")
    refusals = [f"Refused: {objection}." for objection in policy.objections(terms)]
    lines += refusals or ["site.toml allows all of it."]
    return list(map(printable, lines)), not refusals


def _describe_groups(policy: Policy, terms: Terms) -> str:
    """Returns a sentence on how the run would divide the site's images into groups (patients)."""
    if policy.group:
        return f"The site's groups are by {policy.group}, as site.toml says, whatever the run asks."
    if (group := terms.flags.get("data.group", "null")) == "null":
        return "The site's groups are those that its data shows. group in site.toml can fix them."
    return (
        f"The run asks for --data.group {group}. Once the site reads its images, it refuses that "
        "if it splits the groups that they show."
    )


def _describe_queries(terms: Terms) -> Iterator[str]:
    """Yields the lines that show the run's main flags, and what the site would send."""
    flags = terms.flags
    yield from (f"  --{flag} {flags[flag]}" for flag in _SHOWN if flag in flags)
    is_masked = flags.get("secure_aggregation") == "true"
    yield "The site would send, " + ("under masks:" if is_masked else "WITHOUT MASKS:")
    yield from (f"  {kind}: {QUERIES.get(kind, 'unknown')}" for kind in terms.queries)
    budgets = flags.get("privacy.epsilon", "null"), flags.get("privacy.noise_multiplier", "null")
    if any(budget != "null" for budget in budgets):
        yield "The run has --privacy, so the site sends no metric and nothing about its images."
    else:
        yield "It would also tell its number of images, and the range of any of over 8 bits."
