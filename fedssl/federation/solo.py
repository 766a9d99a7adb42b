"""What a client would have had without the others."""

from fedssl.federation.cohort import take_means
from fedssl.federation.federation import Federation
from fedssl.federation.messages import Client, Message
from fedssl.federation.site import Site
from fedssl.federation.weights import Weights, copy_into, weights_of
from fedssl.methods import Method
from fedssl.schedules import Progress
from fedssl.seeding import seeded


def train_alone(federation: Federation, client: Client, start: Weights, at: Progress) -> Method:
    """From these weights, for as many visits as a client has had by then on average.

    The result is the working copy, which the next visit overwrites. No client's state changes.
    """
    trainer = federation.client_trainers[0]
    nothing = take_means(trainer.model, Message())
    copy_into(weights_of(trainer.model), start)
    visits = max(round(at.done * federation.clients_per_round / len(federation.clients)), 1)
    for visit in range(visits):
        progress = Progress(visit * at.done // visits, at.total)
        site = Site(client, nothing, progress, trainer, federation.sites.data)
        site.is_new = not visit
        with seeded(federation.seed, "alone", progress.done, client.id):
            site.fit()
    return trainer.model
