"""Asks for several sums in a row, which fit together only if the same sites are in each."""

from collections.abc import Sequence

from fedssl.exchange.query import Query
from fedssl.exchange.sites import Sites
from fedssl.site.messages import Client, Message
from fedssl.site.weights import Weights


class SiteLeft(Exception):
    """Raised when a series has lost a site after its first sum, or has no site at all."""


class Series:
    """A series of queries, such as those that fit one head, which the same sites must all answer.

    The sites that answer the first query must answer every later one, or `SiteLeft` is raised.
    Under secure aggregation, a sum that lacks one of them is never unmasked, as its difference from
    another sum would be that site's answer. For the same reason, a masked series must not start
    again without that site. Queries to which the sites add privacy noise are exempt.

    Attributes:
        present: The clients that answered the last query, and are asked the next.
        has_begun: Whether the first query has been put.
    """

    def __init__(self, sites: Sites, among: Sequence[Client]) -> None:
        self.sites, self.present, self.has_begun = sites, among, False

    def sum(self, query: Query, message: Message) -> Weights:
        """Sends every site the same message, and returns the sum of their answers."""
        asked = self.present
        needs_all = self.has_begun and not query.is_noised
        answers = self.sites.ask(query, lambda _: message, asked, needs_all)
        self.present, self.has_begun = answers.replying, True
        if not self.present or (needs_all and len(self.present) < len(asked)):
            raise SiteLeft
        return answers.sum().delta
