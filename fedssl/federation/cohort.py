"""For `user_vectors="cohort"`: the mean embeddings that a round's clients swap before training."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.evaluation.features import evaluating
from fedssl.federation.messages import Client, Message
from fedssl.federation.site import Site
from fedssl.federation.update_steps import UpdateStep
from fedssl.federation.weights import Weights
from fedssl.methods import Method

_MEANS = "cohort_means"


def check_cohort(size: int, keeps_weights: bool, steps: Sequence[UpdateStep]) -> None:
    flag, remedy = "--method.user_vectors cohort", "--method.user_vectors learned"
    for step in steps:
        if step.hides_updates:
            raise UsageError(
                f"{step.hides_updates} cannot cover {flag}, which shows each client's mean "
                f"embedding to the server and the others: use {remedy}"
            )
    if keeps_weights:
        raise UsageError(
            f"{flag} compares clients under one model, and with this --algorithm each has its "
            f"own: use {remedy}"
        )
    if size < 2:
        raise UsageError(
            f"{flag} needs others to compare with: set --clients_per_round to 2 or more"
        )


def mean_embedding(site: Site) -> Tensor:
    """Of one view each of some of the client's images."""
    method = site.model
    sample = site.some_images(method.user_images)
    with evaluating(method), site.precision():
        return method.verifier.mean(method.encoder(site.views(sample, site.rng)))


def means_to_send(cohort: Sequence[Client], replies: Mapping[int, Weights]) -> dict[int, Weights]:
    """For each client, all the means with its own first. Zeros keep the absent ones' places."""
    if not replies:
        return {}
    absent = {"mean": torch.zeros_like(next(iter(replies.values()))["mean"])}
    means = torch.stack([replies.get(client.id, absent)["mean"] for client in cohort])
    return {client.id: {_MEANS: means.roll(-place, 0)} for place, client in enumerate(cohort)}


def take_means(method: Method, message: Message) -> Message:
    """Hand them to the method. The rest of the message is the algorithm's."""
    if not method.meets_cohort:
        return message
    extras = dict(message.extras)
    method.verifier.meet(extras.pop(_MEANS, None))
    return replace(message, extras=extras)
