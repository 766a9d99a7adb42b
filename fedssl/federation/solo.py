"""Trains one client by itself, to show what it would have had without the federation."""

from fedssl.federation.federation import Federation
from fedssl.methods import Method
from fedssl.runtime.schedules import Progress
from fedssl.runtime.seeding import seeded
from fedssl.site.messages import Client, Message
from fedssl.site.site import Site
from fedssl.site.weights import Weights, copy_into, weights_of


def train_alone(federation: Federation, client: Client, start: Weights, at: Progress) -> Method:
    """Returns the model that a client gets by training from the weights `start` without others.

    It trains for as many visits as a client has had, on average, by the progress `at`. The result
    is the working copy, which the next visit overwrites. No client's stored state changes.
    """
    trainer = federation.client_trainers[0]
    copy_into(weights_of(trainer.model), weights_of(federation.method) | start)
    clients = len(federation.clients) + federation.assignment.elsewhere
    visits = max(round(at.done * federation.clients_per_round / clients), 1)
    for visit in range(visits):
        progress = Progress(visit * at.done // visits, at.total)
        site = Site(client, Message(), progress, trainer, federation.simulator.data)
        site.is_new = not visit
        with seeded(federation.seed, "alone", progress.done, client.id):
            site.fit()
    return trainer.model
