"""What a provider's node is asked, and what it answers."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, with_config
from pydantic.alias_generators import to_camel

from sledger.protocol.fields import Address, Amount, Hash, Hex, Id, Signature, Time, json_object, keccak
from sledger.protocol.quotes import Image, Quote
from sledger.protocol.signing import Domain
from sledger.protocol.units import DAY, HOUR, MAX_GPUS

MAX_WALLETS = 32
SESSION_SECONDS, MAX_TOKEN_SECONDS = 12 * HOUR, 30 * DAY
TOKEN = "[A-Za-z0-9_-]{43}"
TOKEN_ID = "[0-9a-f]{12}"
TOKEN_LABEL = r"[\w .@/-]{1,64}"

BookingId = Annotated[int, Field(strict=True, ge=1, lt=2**63)]
Token = Annotated[str, Field(pattern=f"^{TOKEN}$")]
_Seconds = Annotated[int, Field(strict=True, ge=1, lt=2**32)]
Party = Literal["renter", "operator"]
WorkspaceState = Literal["preparing", "waiting", "ready", "failed", "ended"]
Ending = Literal[
    "exited",
    "disconnected",
    "revoked",
    "replaced",
    "passkey removed",
    "booking ended",
    "node stopped",
    "token revoked",
    "token expired",
]
TokenId = Annotated[str, Field(pattern=f"^{TOKEN_ID}$")]

# A later node may say more.
_answer = with_config(ConfigDict(alias_generator=to_camel, extra="ignore"))


@_answer
@dataclass(frozen=True)
class Failure:
    error: str


@_answer
@dataclass(frozen=True)
class NodeStatus:
    """`instance` is new at each start."""

    url: str
    site: Id
    chain_id: int
    market: Address
    instance: Token
    sees_chain: bool


@_answer
@dataclass(frozen=True)
class Problems:
    problems: tuple[str, ...]


@_answer
@dataclass(frozen=True)
class MachineOffer:
    machine_id: Id
    model: str
    gpu_memory_gib: int
    free_gpus: int
    cores_per_gpu: int
    memory_mib_per_gpu: int
    images: tuple[str, ...]
    internet: bool
    simulated: bool
    rate_usdc_per_gpu_hour: Amount
    index_usdc_per_gpu_hour: Amount | None


@_answer
@dataclass(frozen=True)
class Offers:
    offers: tuple[MachineOffer, ...]


@json_object
@dataclass(frozen=True)
class QuoteRequest:
    """`gpuMemoryGib` is the least that each GPU may have."""

    renter: Address
    image: Image
    seconds: _Seconds
    gpus: Annotated[int, Field(strict=True, ge=1, le=MAX_GPUS)] = 1
    gpu_memory_gib: Annotated[int, Field(strict=True, ge=0)] = 0


@_answer
@dataclass(frozen=True)
class Quoted:
    quote: Quote
    offer: MachineOffer
    expires_at: Time


@json_object
@dataclass(frozen=True)
class ExtensionRequest:
    seconds: _Seconds


@_answer
@dataclass(frozen=True)
class VaultBalance:
    free_usdc: Amount
    locked_usdc: Amount


@_answer
@dataclass(frozen=True)
class WorkspaceStatus:
    booking_id: BookingId
    machine_id: Id
    state: WorkspaceState
    detail: str
    is_lease: bool
    # Null unless the workspace is ready.
    seconds_left: int | None


@_answer
@dataclass(frozen=True)
class Nonce:
    nonce: Hash


@json_object
@dataclass(frozen=True)
class AccessRequest:
    """With no `wallets`, the list is the renter alone. At first it needs a `quote` or an `image`."""

    wallets: Annotated[tuple[Address, ...], Field(max_length=MAX_WALLETS)] = ()
    quote: Quote | None = None
    image: Image | None = None


@_answer
@dataclass(frozen=True)
class Access:
    booking_id: BookingId
    wallets: tuple[Address, ...]
    opened_at: Time
    opened_by: Party
    revoked_at: Time | None
    revoked_by: Party | None


@_answer
@dataclass(frozen=True)
class OpenedAccess:
    """The service key is given this once."""

    access: Access
    service_key: Token


@_answer
@dataclass(frozen=True)
class AccessList:
    access: tuple[Access, ...]


@_answer
@dataclass(frozen=True)
class ShellReceipt:
    """If the node was killed, `closedAt` stays null."""

    id: int
    booking_id: BookingId
    wallet: Address
    passkey: Hash
    opened_at: Time
    closed_at: Time | None
    ending: Ending | None
    # The token or the session that opened it, if one did.
    token: TokenId | None
    token_label: str | None


@_answer
@dataclass(frozen=True)
class ShellReceipts:
    shells: tuple[ShellReceipt, ...]


@json_object
@dataclass(frozen=True)
class TokenRequest:
    """With no `label`, it is a person's session, whose expiry leaves its open shells open."""

    seconds: Annotated[int, Field(strict=True, ge=1, le=MAX_TOKEN_SECONDS)]
    label: Annotated[str, Field(pattern=f"^{TOKEN_LABEL}$")] | None = None


@json_object
@dataclass(frozen=True)
class SignInRequest:
    """With a `token`, the grant can also be exchanged for that token. The passkey's page says so."""

    booking_id: BookingId
    wallet: Address
    service_key: Annotated[str, Field(max_length=200)]
    token: TokenRequest | None = None


@json_object
@dataclass(frozen=True)
class Bearer:
    """A grant, or a token."""

    secret: Annotated[str, Field(max_length=200)]


@json_object
@dataclass(frozen=True)
class Revocation(Bearer):
    """With a `bookingId`, a token of any other booking is refused, and stays valid."""

    booking_id: BookingId | None = None


@_answer
@dataclass(frozen=True)
class AccessToken:
    """`wallet` signed in to make it, with `passkey`. A session has no `label`."""

    id: TokenId
    label: str | None
    booking_id: BookingId
    wallet: Address
    passkey: Hash
    opened_at: Time
    expires_at: Time
    revoked_at: Time | None


@_answer
@dataclass(frozen=True)
class IssuedToken:
    """The secret is given this once."""

    token: AccessToken
    secret: Token


@_answer
@dataclass(frozen=True)
class AccessTokens:
    tokens: tuple[AccessToken, ...]


@_answer
@dataclass(frozen=True)
class SignIn:
    """The grant is worth nothing until the ceremony is done. It then opens one shell, within a minute."""

    ceremony: Token
    grant: Token


@_answer
@dataclass(frozen=True)
class Enrolment:
    ceremony: Token


@_answer
@dataclass(frozen=True)
class Credential:
    credential_id: Hex
    public_key: Hex


@_answer
@dataclass(frozen=True)
class Ceremony:
    """`options` are WebAuthn's, as JSON. With no `bookingId` it makes a passkey, which is then `made`."""

    state: Literal["waiting", "done", "failed"]
    wallet: Address
    booking_id: BookingId | None
    code: str
    options: dict[str, Any]
    made: Credential | None
    token: TokenRequest | None


@json_object
@dataclass(frozen=True)
class CeremonyAnswer:
    """What the browser's `PublicKeyCredential.toJSON()` gave."""

    credential: dict[str, Any]


@json_object
@dataclass(frozen=True)
class Binding:
    """The wallet's signature of the passkey that the ceremony made."""

    ceremony: Token
    signature: Signature


@_answer
@dataclass(frozen=True)
class Passkey:
    """`id` is the keccak256 of the credential's."""

    id: Hash
    added_at: Time


@_answer
@dataclass(frozen=True)
class Passkeys:
    passkeys: tuple[Passkey, ...]


SCHEME = "Sledger"

_REQUEST_TYPEHASH = keccak(b"Request(string node,string method,string path,bytes body,bytes32 nonce)")
_PASSKEY_TYPEHASH = keccak(b"Passkey(string node,address wallet,bytes credentialId,bytes publicKey)")


class NodeIdentity(NamedTuple):
    """What a wallet signs names the node, so that one node cannot pass a signature to another."""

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
