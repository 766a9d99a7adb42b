"""Sums that fit together only if the same sites answer each."""

from collections.abc import Sequence

from fedssl.exchange.query import Query
from fedssl.exchange.sites import Sites
from fedssl.site.messages import Client, Message
from fedssl.site.weights import Weights


class SiteLeft(Exception):
    """A series lost a site after its first sum, or had none."""


class Series:
    """The sites that answer the first question must answer all.

    A masked sum that lacks one is never opened, as its difference from another would be that
    site's. For the same reason, a masked series must not start again without it.

    Attributes:
        present: The sites that answered the last question.
    """

    def __init__(self, sites: Sites, among: Sequence[Client]) -> None:
        self.sites, self.present, self.has_begun = sites, among, False

    def sum(self, question: Query, message: Message) -> Weights:
        asked, has_begun = self.present, self.has_begun
        needs_all = has_begun and not question.is_noised
        answers = self.sites.ask(question, lambda _: message, asked, needs_all)
        self.present, self.has_begun = answers.replying, True
        if not self.present or (needs_all and len(self.present) < len(asked)):
            raise SiteLeft
        return answers.sum().delta
