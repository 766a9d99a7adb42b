"""SCAFFOLD (arXiv 1910.06378), with the control variates of the paper's option II."""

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
    """Corrects the clients' drift with control variates (SCAFFOLD, arXiv 1910.06378).

    Client k keeps c_k, an estimate of its own mean gradient, and the server keeps c, the mean of
    those over all clients. A client adds c - c_k to each of its gradients, which turns its steps
    towards the common optimum. c goes down with the weights and the change to c_k comes up, so the
    traffic about doubles. Clients must use plain SGD.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(
        ...     method, data, partition=clients, algorithm=fedssl.Scaffold()
        ... )
    """

    default_weighting = "equal"
    keeps_state = True

    def send(self, round: Round, client: Client) -> Message:
        if not round.state:
            round.state |= zeros_like(trained_parameters(round.method))
        return Message(round.weights, nest(_CONTROL, round.state))

    def train(self, site: Site) -> None:
        control, parameters = unnest(_CONTROL, site.received.extras), trained_parameters(site.model)
        site.state = site.state or zeros_like(control)
        own_control = {name: site.state[name] for name in parameters}
        correction = list(difference(control, own_control).values())
        site.fit(before_step=lambda: add_to_gradients(parameters.values(), correction))

    def upload(self, site: Site) -> Update:
        """Sets c_k to the mean of this visit's uncorrected gradients, and sends its change too."""
        update, control = super().upload(site), unnest(_CONTROL, site.received.extras)
        if steps_times_rate := site.steps * site.model.learning_rate(site.progress):
            corrected_gradients = torch._foreach_div(
                [update.delta[name] for name in control], -steps_times_rate
            )
            change = difference(dict(zip(control, corrected_gradients, strict=True)), control)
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
