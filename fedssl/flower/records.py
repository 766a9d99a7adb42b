"""Flower's types of message, and their contents as bytes. Nothing here needs torch."""

from flwr.app import RecordDict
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
