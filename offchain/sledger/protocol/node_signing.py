"""What a wallet signs for a provider's node. Each names the node, so that one cannot pass it to another."""

from typing import NamedTuple

from sledger.protocol.fields import keccak
from sledger.protocol.node_api import Credential
from sledger.protocol.signing import Domain

SCHEME = "Sledger"

_REQUEST_TYPEHASH = keccak(b"Request(string node,string method,string path,bytes body,bytes32 nonce)")
_PASSKEY_TYPEHASH = keccak(b"Passkey(string node,address wallet,bytes credentialId,bytes publicKey)")


class NodeIdentity(NamedTuple):
    url: str
    chain_id: int
    market: str

    def request_digest(self, method: str, path: str, body: bytes, nonce: bytes) -> bytes:
        return self._digest(_REQUEST_TYPEHASH, *map(keccak, (method.encode(), path.encode(), body)), nonce)

    def passkey_digest(self, wallet: str, made: Credential) -> bytes:
        return self._digest(
            _PASSKEY_TYPEHASH, int(wallet, 16), keccak(made.credential_id), keccak(made.public_key)
        )

    def _digest(self, typehash: bytes, *fields: int | bytes) -> bytes:
        return Domain(self.chain_id, self.market, "Sledger Node").digest(
            typehash, keccak(self.url.encode()), *fields
        )
