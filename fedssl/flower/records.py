"""Flower's types of message, and their contents as bytes. Nothing here needs torch."""

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as Proto

# Who a node is, how much it holds, and an algorithm's task.
HELLO, COUNT, VISIT = "query.hello", "query.count", "train"
# Sums over a site's labelled images, and its row of sites.csv.
SUMS, ROW = "query.sums", "query.row"
# The stages of secure aggregation that come before and after a visit or a sum.
KEYS, SHARE, UNMASK = "query.keys", "query.share", "query.unmask"
KINDS = (HELLO, COUNT, VISIT, SUMS, ROW, KEYS, SHARE, UNMASK)


def to_bytes(content: RecordDict) -> bytes:
    return recorddict_to_proto(content).SerializeToString()


def from_bytes(content: bytes) -> RecordDict:
    return recorddict_from_proto(Proto.FromString(content))


def reply_to(message: Message, answer: RecordDict | Error) -> Message:
    """Dated as the message is, so that the site's clock does not matter."""
    asked = message.metadata
    route = asked.run_id, "", asked.dst_node_id, asked.src_node_id, asked.message_id, asked.group_id
    metadata = Metadata(*route, asked.created_at, asked.ttl, asked.message_type)
    if isinstance(answer, Error):
        return make_message(metadata, error=answer)
    return make_message(metadata, answer)
