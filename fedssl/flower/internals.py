"""Every name of Flower's that fedssl uses and that is not in its public API.

`pyproject.toml` pins Flower's minor version for their sake. Each loads when it is first used, as a
site needs none of the SuperLink's.
"""

from importlib import import_module
from typing import Any

NAMES = {
    # The SuperLink, as an ASGI app. `run_grid.py` also calls the LinkState that this holds.
    "flwr.superlink.main": ["create_app"],
    "flwr.supercore.fab": ["Fab"],
    # The SuperNode's main loop, and the state that it shares with an executor.
    "flwr.supernode.start_client_internal": ["start_client_internal", "_insert_message"],
    "flwr.supernode.nodestate": ["NodeStateFactory"],
    "flwr.supernode.nodestate.in_memory_nodestate": ["InMemoryNodeState"],
    "flwr.supercore.object_store": ["ObjectStoreFactory"],
    # Messages, and the objects in which they travel.
    "flwr.app.message": ["make_message", "remove_content_from_message"],
    "flwr.common.serde": ["recorddict_from_proto", "recorddict_to_proto"],
    "flwr.proto.recorddict_pb2": ["RecordDict"],
    "flwr.supercore.inflatable.inflatable_object": [
        *("get_all_nested_objects", "get_object_tree", "iterate_object_tree"),
        "no_object_id_recompute",
    ],
    "flwr.supercore.inflatable.inflatable_utils": ["inflate_object_from_contents"],
    "flwr.supercore.task_identity": ["TaskIdentity"],
    # Keys and masks.
    "flwr.supercore.primitives.asymmetric": ["public_key_to_bytes", "sign_message"],
    "flwr.common.secure_aggregation.crypto.shamir": ["combine_shares", "create_shares"],
    "flwr.common.secure_aggregation.crypto.symmetric_encryption": [
        *("decrypt", "encrypt", "generate_shared_key")
    ],
    # Constants.
    "flwr.common.constant": [
        *("ErrorCode", "SubStatus", "HEARTBEAT_DEFAULT_INTERVAL", "ISOLATION_MODE_PROCESS"),
        *("NOOP_ACCOUNT_NAME", "NOOP_FLWR_AID", "SUPERLINK_NODE_ID", "TIMESTAMP_HEADER"),
    ],
    "flwr.supercore.constant": [
        *("TaskType", "NOOP_FEDERATION_ID"),
        *("FLEET_HTTP_PUBLIC_KEY_HEADER", "FLEET_HTTP_SIGNATURE_HEADER"),
    ],
}


def __getattr__(name: str) -> Any:
    for module, names in NAMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(name)


def set_metadata(message: Any, **fields: object) -> None:
    """Sets fields that Flower keeps read-only, such as `message_id`."""
    vars(message.metadata).update({f"_{name}": value for name, value in fields.items()})


def configure_supernode(signer: Any, longest_pause: float, piece_bytes: int) -> None:
    """Replaces the three parts of the SuperNode that have no option, in the process that runs it.

    Args:
        signer: Makes the interceptor that signs each call, from the private and the public key.
        longest_pause: The most seconds between two tries of a call.
        piece_bytes: The size of the pieces in which it uploads an array.
    """
    replacements = {
        ("flwr.supernode.fleet_http_connection", "NodeAuthHttpInterceptor"): signer,
        ("flwr.supercore.retry.http_retry", "MAX_RETRY_DELAY"): longest_pause,
        ("flwr.app.message.array", "FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE"): piece_bytes,
    }
    for (module, name), value in replacements.items():
        assert hasattr(import_module(module), name)
        setattr(import_module(module), name, value)
