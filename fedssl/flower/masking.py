"""The masks of secure aggregation, as in SecAgg+ (Bell et al., 2020).

A mask here is a stream of random integers. A site adds one from a seed of its own, and one for each
neighbour, which that neighbour subtracts. The neighbours hold secret shares of the site's seed and
of its key. If the site's reply arrives, the server gets the seed, and removes the first mask. If
not, it gets the key, and removes the masks that the neighbours shared with the site. It never gets
both.

Key agreement, encryption and secret sharing are Flower's. Its masks are not used, as it folds each
seed to 32 bits for a Mersenne Twister. It all assumes a server that follows the protocol.
"""

import json
import secrets
from base64 import urlsafe_b64decode
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from fedssl.errors import UsageError
from fedssl.exchange.steps.secure_sum import FEWEST_CLIENTS
from fedssl.federation import Weights
from fedssl.flower.internals import (
    combine_shares,
    create_shares,
    decrypt,
    encrypt,
    generate_shared_key,
)

_CURVE, _SECRET_BYTES = ec.SECP256R1(), 32

# Each site's public keys, as text: one for its `channel` to the others, and one for its `masks`.
Keys = Mapping[str, Mapping[str, str]]


def add_mask(tensors: Weights, seed: bytes, sign: int) -> None:
    """Adds the mask of this seed to the tensors in place, or with a negative `sign` subtracts it.

    The tensors must be integers on the CPU. They wrap around.
    """
    stream = Cipher(ChaCha20(seed, nonce=bytes(16)), mode=None).encryptor()  # a seed serves once
    for name in sorted(tensors):
        values = tensors[name].numpy()
        mask = np.frombuffer(stream.update(bytes(values.nbytes)), values.dtype.newbyteorder("<"))
        (np.add if sign > 0 else np.subtract)(values, mask.reshape(values.shape), out=values)


class Masker:
    """A site's side of one masked exchange, with its secrets in the file at `path`.

    The stages are `advertise`, `share`, `mask` and `reveal`. Each can run once, in that order, and
    the last deletes the secrets.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def advertise(self) -> dict[str, str]:
        """Makes new secrets, and returns the public keys `channel` and `masks`, in hexadecimal."""
        keys = {use: ec.generate_private_key(_CURVE) for use in ("channel", "masks")}
        numbers = {use: key.private_numbers().private_value for use, key in keys.items()}
        self._store("share", numbers | {"seed": secrets.token_hex(_SECRET_BYTES)})
        return {use: _public_text(key) for use, key in keys.items()}

    def share(self, me: str, keys: Keys, threshold: int) -> dict[str, str]:
        """Returns for each neighbour a share of this site's seed and key, encrypted for it alone.

        Args:
            me: This site's name.
            keys: The public keys of its neighbours, itself among them.
            threshold: How many shares it takes to recover a secret.
        """
        own = self._load_and_delete("share")
        _require(len(keys) / 2 < threshold <= len(keys) and threshold >= FEWEST_CLIENTS)
        to_share = bytes.fromhex(own["seed"]), own["masks"].to_bytes(_SECRET_BYTES)
        shares = (create_shares(secret, threshold, len(keys)) for secret in to_share)
        sealed = {}
        for site, seed, key in zip(keys, *shares, strict=True):
            letter = json.dumps({"from": me, "to": site, "seed": seed.hex(), "key": key.hex()})
            channel = _shared_key(own["channel"], keys[site]["channel"])
            sealed[site] = encrypt(channel, letter.encode()).decode()
        self._store("mask", own | {"me": me, "keys": keys, "threshold": threshold})
        return sealed

    def threshold(self) -> int:
        """Returns the fewest sites whose sum can be unmasked with the masks that are being made."""
        _require(self.path.exists())
        own = json.loads(self.path.read_bytes())
        _require(own["stage"] == "mask")
        return int(own["threshold"])

    def mask(self, tensors: Weights, sealed: Mapping[str, str]) -> None:
        """Masks the tensors in place.

        `sealed` has the shares that the neighbours sent, by sender.
        """
        own = self._load_and_delete("mask")
        _require(len(sealed) >= own["threshold"])
        add_mask(tensors, bytes.fromhex(own["seed"]), 1)
        for site in sealed.keys() - {own["me"]}:
            seed = urlsafe_b64decode(_shared_key(own["masks"], own["keys"][site]["masks"]))
            add_mask(tensors, seed, _sign(own["me"], site))
        self._store("reveal", own | {"sealed": sealed})

    def reveal(self, survivors: Collection[str]) -> dict[str, str]:
        """Returns one secret share for each neighbour, by name, with which the server unmasks.

        `survivors` are the neighbours whose masked replies reached the server. The share is of the
        neighbour's seed if it is a survivor, and otherwise of its private key.
        """
        own, shares = self._load_and_delete("reveal"), {}
        _require(len(own["sealed"].keys() & survivors) >= own["threshold"])
        for site, sealed in own["sealed"].items():
            channel = _shared_key(own["channel"], own["keys"][site]["channel"])
            letter = json.loads(decrypt(channel, sealed.encode()))
            _require((letter["from"], letter["to"]) == (site, own["me"]))
            shares[site] = letter["seed" if site in survivors else "key"]
        return shares

    def _store(self, stage: str, own: dict[str, Any]) -> None:
        """Writes the secrets, with the name of the stage that may use them next."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch(mode=0o600)
        self.path.write_text(json.dumps(own | {"stage": stage}), encoding="utf-8")

    def _load_and_delete(self, stage: str) -> dict[str, Any]:
        """Returns the secrets for this stage. They are deleted even if it is the wrong one."""
        _require(self.path.exists())
        own: dict[str, Any] = json.loads(self.path.read_bytes())
        self.path.unlink()
        _require(own["stage"] == stage)
        return own


def unmask(
    tensors: Weights,
    keys: Keys,
    survivors: Mapping[str, Collection[str]],
    shares: Mapping[str, list[str]],
) -> None:
    """Removes from these tensors, in place, all the masks that would not cancel in the sum.

    Args:
        tensors: The tensors of any one reply in the sum.
        keys: Every site's public keys.
        survivors: For each site that sent shares, those of its neighbours whose replies came.
        shares: For each such site, enough shares of its seed if it replied, and else of its key.
    """
    for site, neighbours in survivors.items():
        secret = combine_shares(list(map(bytes.fromhex, shares[site])))
        if site in neighbours:
            add_mask(tensors, secret, -1)
            continue
        for survivor in neighbours:
            seed = urlsafe_b64decode(_shared_key(int.from_bytes(secret), keys[survivor]["masks"]))
            add_mask(tensors, seed, -_sign(survivor, site))


def _sign(site: str, other: str) -> int:
    """Returns whether `site` adds (1) or subtracts (-1) the mask that it shares with `other`."""
    return 1 if site < other else -1


def _public_text(key: ec.EllipticCurvePrivateKey) -> str:
    return key.public_key().public_bytes(Encoding.X962, PublicFormat.CompressedPoint).hex()


def _shared_key(private: int, public: str) -> bytes:
    """Returns the key on which two sites agree, from one's private and the other's public key."""
    other = ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, bytes.fromhex(public))
    return generate_shared_key(ec.derive_private_key(private, _CURVE), other)


def _require(holds: bool) -> None:
    if not holds:
        raise UsageError("the server's message does not fit the secure aggregation under way")
