"""The exchange before a round's training, which tells each client about its cohort.

There are two. A loss that calls `cohort_mean` gets the means of those values over the cohort, which
can be summed securely. With `--method.user_vectors cohort`, each client instead gets every other's
mean embedding. Either result joins the message with which the client is then asked to train.
"""

import math
from collections.abc import Callable
from functools import partial

import torch

from fedssl.errors import UsageError
from fedssl.evaluation.features import evaluating
from fedssl.exchange.query import Query, StatisticsQuery
from fedssl.federation.round import Round
from fedssl.runtime.devices import to_device
from fedssl.site.messages import Client, Message, Update, nest
from fedssl.site.passes import Trial, record
from fedssl.site.site import COHORT, EMBEDDINGS, IMAGES, MEANS, Site
from fedssl.site.weights import Weights, shapes_of


def statistics_query(trial: Trial, weigh: Callable[[Client], int], device: torch.device) -> Query:
    """Returns the query for the values of `cohort_mean`, in which a client counts by `weigh`.

    If the loss gives a bound for every value, the query has one for all of them as one vector.
    """
    like = {name: to_device(value, device) for name, value in trial.values.items()}
    bounds = [bound for bound in trial.bounds.values() if bound is not None]
    bound = math.hypot(*bounds) if len(bounds) == len(like) else None
    answer = partial(_statistics, like, weigh)
    return StatisticsQuery("cohort statistics", answer, like, bound=bound)


def share_statistics(round: Round, query: Query, batch_size: int) -> None:
    """Averages the cohort's values of `cohort_mean`, and adds the means to its next messages."""
    total = round.sites.sum(query, lambda _: Message(round.weights), round.cohort)
    if total.weight:
        counts = [float(extras[IMAGES]) for extras in total.extras.values()]
        # Privacy lets no count through, and weighs the sum as a cohort of the expected size.
        images = sum(counts) if counts else total.weight * batch_size
        means = nest(MEANS, total.delta) | {IMAGES: to_device(float(images), round.ranks.device)}
        round.sites.standing_extras = {client: nest(COHORT, means) for client in round.cohort}


def _statistics(like: Weights, weigh: Callable[[Client], int], site: Site) -> Update:
    """Runs at a client, and records those values on the batches that it is about to train on."""
    site.trainer.start_round(site.progress)
    if batches := site.batches():
        if site.is_new:
            site.model.on_first_visit()
        values, passes = record(site.trainer, batches, site.graph_budget)
    else:
        values, passes = like, []
    if shapes_of(values) != shapes_of(like):
        raise UsageError(
            f"--method {type(site.model).__name__} must give cohort_mean the same names and shapes "
            "in every step: give it means over the batch, whatever its size"
        )
    site.first_passes = passes
    images = torch.tensor(sum(len(first.batch) for first in passes), dtype=torch.float64)
    return Update(site.client, values, weigh(site.client) if passes else 0, {IMAGES: images})


def _mean_embedding(site: Site) -> Update:
    """Runs at a client, and reports the verification head's mean output on some of its images."""
    method = site.model
    sample = site.some_images(method.user_images)
    with evaluating(method), site.precision():
        mean = method.verifier.mean(method.encoder(site.views.one_of_each(sample, site.rng)))
    return Update(site.client, extras={"mean": mean})


EMBEDDINGS_QUERY = StatisticsQuery("cohort embeddings", _mean_embedding)


def share_embeddings(round: Round) -> None:
    """Collects the cohort's mean embeddings, and adds them all to each client's next message.

    A client's own comes first. One that did not reply has a row of zeros.
    """
    answers = round.sites.each(EMBEDDINGS_QUERY, lambda _: Message(round.weights), round.cohort)
    if by_client := {update.client: update.extras["mean"] for update in answers}:
        zeros = torch.zeros_like(next(iter(by_client.values())))
        means = torch.stack([by_client.get(client, zeros) for client in round.cohort])
        for place, client in enumerate(round.cohort):
            round.sites.standing_extras[client] = nest(COHORT, {EMBEDDINGS: means.roll(-place, 0)})
