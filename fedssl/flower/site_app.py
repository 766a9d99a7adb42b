"""A Flower app for a site, around whatever answers its messages."""

from collections.abc import Callable

from flwr.app import Context, RecordDict
from flwr.app import Message as Envelope
from flwr.clientapp import ClientApp

from fedssl.flower.records import KINDS

# From the --node-config, the id of Flower's run, the type of a message and its content.
Answer = Callable[[dict[str, str], int, str, RecordDict], RecordDict]


class FailedElsewhere(Exception):
    """Its text is the name of an exception that another process has logged."""


def site_app(answer: Answer) -> ClientApp:
    def handle(envelope: Envelope, context: Context) -> Envelope:
        settings = {key: str(value) for key, value in context.node_config.items()}
        try:
            kind = envelope.metadata.message_type
            reply = answer(settings, context.run_id, kind, envelope.content)
        # Flower logs the cause here, and sends on only the last message, which names no file.
        except Exception as error:
            name = error if isinstance(error, FailedElsewhere) else type(error).__name__
            raise RuntimeError(f"{name}: see the site's own log") from error
        return Envelope(reply, reply_to=envelope)

    app = ClientApp()
    for category, _, action in (kind.partition(".") for kind in KINDS):
        getattr(app, category)(action or "default")(handle)
    return app
