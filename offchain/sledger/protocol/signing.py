"""EIP-712 digests and the one accepted form of signature."""

from dataclasses import dataclass
from functools import cached_property

from coincurve import PrivateKey, PublicKey

from sledger.protocol.fields import keccak, to_address

CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141

_DOMAIN_TYPEHASH = keccak(
    b"EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
)


def abi_words(*values: int | bytes) -> bytes:
    """`abi.encode` of unsigned integers and 32-byte values."""
    return b"".join([value.to_bytes(32) if isinstance(value, int) else value for value in values])


def typed_digest(separator: bytes, *struct: int | bytes) -> bytes:
    return keccak(b"\x19\x01" + separator + keccak(abi_words(*struct)))


@dataclass(frozen=True)
class Domain:
    """Binds a signature to one Ledger on one chain."""

    chain_id: int
    ledger: str
    # Lease quotes have another name, and the Leases in the Ledger's place.
    name: str = "Sledger"

    @cached_property
    def separator(self) -> bytes:
        return keccak(
            abi_words(
                _DOMAIN_TYPEHASH,
                keccak(self.name.encode()),
                keccak(b"1"),
                self.chain_id,
                int(self.ledger, 16),
            )
        )

    def digest(self, *struct: int | bytes) -> bytes:
        """The digest of a struct, given as its type hash and then its encoded fields."""
        return typed_digest(self.separator, *struct)


class Key:
    """A secp256k1 key. Its signatures are deterministic, so signing again gives the same bytes."""

    def __init__(self, secret: bytes) -> None:
        self._key = PrivateKey(secret)
        self.address = _address_of(self._key.public_key)

    @property
    def secret(self) -> bytes:
        return self._key.secret

    def sign(self, digest: bytes) -> bytes:
        signature = self._key.sign_recoverable(digest, hasher=None)
        return signature[:64] + bytes([27 + signature[64]])


def recover(digest: bytes, signature: bytes) -> str | None:
    """Who signed, or None unless the signature is 65 bytes with a low `s` and a `v` of 27 or 28."""
    if len(signature) != 65 or signature[64] not in (27, 28):
        return None
    if int.from_bytes(signature[32:64]) > CURVE_ORDER // 2:
        return None
    compact = signature[:64] + bytes([signature[64] - 27])
    try:
        return _address_of(PublicKey.from_signature_and_message(compact, digest, hasher=None))
    except ValueError:
        return None


def _address_of(key: PublicKey) -> str:
    return to_address(keccak(key.format(compressed=False)[1:])[12:])
