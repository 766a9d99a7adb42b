"""SCAFFOLD (arXiv 1910.06378), with the controls of its second option."""

from dataclasses import replace

import torch

from fedssl.errors import UsageError
from fedssl.exchange.uploads import Uploads
from fedssl.federation.algorithms.average import Average, FederationView
from fedssl.federation.round import Round
from fedssl.site.messages import Client, Message, Update, nest, unnest
from fedssl.site.site import Site
from fedssl.site.weights import (
    Weights,
    add_to_gradients,
    added,
    difference,
    trained_parameters,
    zeros_like,
)

_CONTROL = "control"


class Scaffold(Average):
    """Clients correct each gradient by c - c_k: all clients' mean gradient minus their own."""

    default_weighting = "equal"
    keeps_state = True

    def send(self, round: Round, client: Client) -> Message:
        if not round.state:
            round.state |= zeros_like(trained_parameters(round.method))
        return Message(round.weights, nest(_CONTROL, round.state))

    def train(self, site: Site) -> None:
        control, parameters = unnest(_CONTROL, site.received.extras), trained_parameters(site.model)
        site.state = site.state or zeros_like(control)
        own = {name: site.state[name] for name in parameters}
        correction = list(difference(control, own).values())
        site.fit(before_step=lambda: add_to_gradients(parameters.values(), correction))

    def upload(self, site: Site) -> Update:
        update, control = super().upload(site), unnest(_CONTROL, site.received.extras)
        if distance := site.steps * site.model.learning_rate(site.progress):
            gradients = torch._foreach_div([update.delta[name] for name in control], -distance)
            change = difference(dict(zip(control, gradients, strict=True)), control)
        else:
            change = zeros_like(control)
        site.state = added(site.state, change)
        return replace(update, delta=update.delta | nest(_CONTROL, change))

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        mean = uploads.mean(like=round.weights | nest(_CONTROL, round.state))
        # So c stays the mean of every client's c_k, whoever took part.
        share = uploads.weight / sum(map(self.weigh, round.clients))
        if changes := unnest(_CONTROL, mean):
            round.state |= added({name: round.state[name] for name in changes}, changes, share)
        return {name: change for name, change in mean.items() if name in round.weights}

    def check(self, federation: FederationView) -> None:
        super().check(federation)
        if federation.privacy:
            raise UsageError(
                f"--privacy cannot cover --algorithm {type(self).__name__}, as its controls are "
                "outside the clipped update: use Average or FedProx"
            )
        if federation.method.optimizer_name != "sgd" or federation.method.momentum:
            raise UsageError(
                f"--algorithm {type(self).__name__} reads the mean gradient off plain SGD steps: "
                "use --optimizer sgd --momentum 0, with any --server"
            )
