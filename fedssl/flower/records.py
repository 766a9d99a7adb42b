"""The types of the messages that a deployment sends, and their contents as bytes.

A site's SuperNode imports this file, so nothing here may need torch.
"""

from typing import Any

from flwr.app import Error, Message, Metadata, RecordDict

from fedssl.flower import internals

# These ask a site for its name, for its number of images, and to run one of an algorithm's tasks.
HELLO, COUNT, VISIT = "query.hello", "query.count", "train"
# These ask for sums over a site's labelled images, and for its row of sites.csv.
SUMS, ROW = "query.sums", "query.row"
# The stages of secure aggregation that come before and after a visit or a sum.
KEYS, SHARE, UNMASK = "query.keys", "query.share", "query.unmask"
KINDS = (HELLO, COUNT, VISIT, SUMS, ROW, KEYS, SHARE, UNMASK)
# The code of an error for a reply that began to arrive, beside Flower's own codes.
UPLOAD_BROKE_OFF = 1000


def to_bytes(content: RecordDict) -> bytes:
    return internals.recorddict_to_proto(content).SerializeToString()


def from_bytes(content: bytes) -> RecordDict:
    return internals.recorddict_from_proto(internals.RecordDict.FromString(content))


def reply_to(message: Message, answer: RecordDict | Error) -> Message:
    """Returns the reply to a message, with the message's timestamp in place of the site's clock."""
    asked = message.metadata
    metadata = Metadata(
        run_id=asked.run_id,
        message_id="",
        src_node_id=asked.dst_node_id,
        dst_node_id=asked.src_node_id,
        reply_to_message_id=asked.message_id,
        group_id=asked.group_id,
        created_at=asked.created_at,
        ttl=asked.ttl,
        message_type=asked.message_type,
    )
    if isinstance(answer, Error):
        return internals.make_message(metadata, error=answer)
    return internals.make_message(metadata, answer)


def content_in(store: Any, message_id: str) -> RecordDict | None:
    """Returns a message's content from a Flower object store, or None while a part is missing."""
    if message_id not in store:
        return None
    tree = internals.iterate_object_tree(store.get_object_tree(message_id))
    parts = {part.object_id: store.get(part.object_id) for part in tree}
    if not all(parts.values()):
        return None
    return internals.inflate_object_from_contents(message_id, parts).content
