"""The exchange before the training, which tells each client about its cohort."""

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
from fedssl.site.weights import Weights


def statistics_query(trial: Trial, weigh: Callable[[Client], int], device: torch.device) -> Query:
    """For the values of `cohort_mean`. Each client counts as much as its update will."""
    like = {name: to_device(value, device) for name, value in trial.values.items()}
    bounds = [bound for bound in trial.bounds.values() if bound is not None]
    bound = math.hypot(*bounds) if len(bounds) == len(like) else None
    answer = partial(_statistics, like, weigh)
    return StatisticsQuery("cohort statistics", answer, like, bound=bound)


def share_statistics(round: Round, query: Query, batch_size: int) -> None:
    total = round.sites.sum(query, lambda _: Message(round.weights), round.cohort)
    if total.weight:
        counts = [float(extras[IMAGES]) for extras in total.extras.values()]
        # Privacy lets no count through, and weighs the sum as a cohort of the expected size.
        images = sum(counts) if counts else total.weight * batch_size
        told = nest(MEANS, total.delta) | {IMAGES: to_device(float(images), round.ranks.device)}
        round.sites.standing_extras = {client: nest(COHORT, told) for client in round.cohort}


def _statistics(like: Weights, weigh: Callable[[Client], int], site: Site) -> Update:
    site.trainer.start_round(site.progress)
    if batches := site.batches():
        if site.is_new:
            site.model.on_first_visit()
        values, passes = record(site.trainer, batches, site.graph_budget)
    else:
        values, passes = like, []
    if {n: t.shape for n, t in values.items()} != {n: t.shape for n, t in like.items()}:
        raise UsageError(
            f"--method {type(site.model).__name__} must give cohort_mean the same names and shapes "
            "in every step: give it means over the batch, whatever its size"
        )
    site.first_passes = passes
    images = torch.tensor(sum(len(first.batch) for first in passes), dtype=torch.float64)
    return Update(site.client, values, weigh(site.client) * bool(passes), {IMAGES: images})


def _mean_embedding(site: Site) -> Update:
    method = site.model
    sample = site.some_images(method.user_images)
    with evaluating(method), site.precision():
        mean = method.verifier.mean(method.encoder(site.views.one_of_each(sample, site.rng)))
    return Update(site.client, extras={"mean": mean})


EMBEDDINGS_QUERY = StatisticsQuery("cohort embeddings", _mean_embedding)


def share_embeddings(round: Round) -> None:
    """For `user_vectors="cohort"`: each client gets all the means, with its own first."""
    answers = round.sites.each(EMBEDDINGS_QUERY, lambda _: Message(round.weights), round.cohort)
    if sent := {update.client: update.extras["mean"] for update in answers}:
        absent = torch.zeros_like(next(iter(sent.values())))
        means = torch.stack([sent.get(client, absent) for client in round.cohort])
        for place, client in enumerate(round.cohort):
            round.sites.standing_extras[client] = nest(COHORT, {EMBEDDINGS: means.roll(-place, 0)})
