"""Deploys the market, and signs as a wallet does."""

from typing import NamedTuple

from ape import chain, project
from eth_abi import encode
from eth_account import Account
from eth_account.messages import encode_typed_data

from sledger.protocol.fields import ZERO_HASH, keccak
from sledger.protocol.signing import Key
from sledger.protocol.tallies import Tally
from sledger.protocol.units import DAY, HOUR
from tests.contracts.helpers import MACHINE, MACHINE_IDS, SITE, domain_of, next_address, pack

# This is 222 a second, so that nothing is rounded unless a test means it to be.
RATE = 799_200
FUNDS, BOND = 2_000_000_000, 1_000_000_000
COOL_DOWN = 8 * DAY
MODEL = "H100"
ALL_GPUS = 0xFF
NO_LIMIT = 2**40 - 1
# The offer's notice in hours, and the penalty for one GPU's hour.
NOTICE, PENALTY = 24, RATE // 10
SECOND_MACHINE = pack(MACHINE_IDS[1])
METER, NEXT_METER = Key(keccak(b"meter")), Key(keccak(b"next meter"))

WAITING, STARTED, SETTLED, EXPIRED, CANCELLED = range(1, 6)
PENDING, PAID, MISSED, CLOSED = 0, 3, 4, 5
TERM_OVER, COVER_LOST, TOO_MANY_MISSES, RENTER_CANCELLED, PROVIDER_ENDED, LISTING_CHANGED = range(1, 7)

QUOTE_TYPE = (
    "address renter,bytes32 machineId,uint64 gpus,string image,uint64 rate,uint32 duration,"
    "uint64 maxCost,uint40 issuedAt,bytes32 salt"
)


class MarketTerms(NamedTuple):
    treasury: str
    cool_down: int = COOL_DOWN
    slash_bps: int = 1000
    reward_bps: int = 2000
    max_step_bps: int = 1250


class LeaseTerms(NamedTuple):
    max_escrow: int = 50_000_000
    max_duration: int = 6 * HOUR
    quote_life: int = 300
    ready_timeout: int = 600
    fee_bps: int = 1000


class RentalTerms(NamedTuple):
    sla_minutes: int = 57
    max_misses: int = 3


class Policy(NamedTuple):
    capacity: int = 24
    floor: int = RATE
    ceiling: int = RATE
    target_percent: int = 50
    max_epochs: int = 336
    day_discount_bps: int = 0
    week_discount_bps: int = 0


class Quote(NamedTuple):
    renter: str
    machine_id: bytes = MACHINE
    gpus: int = 1
    image: str = "pytorch/pytorch:2.4"
    rate: int = RATE
    duration: int = HOUR
    max_cost: int = 100_000_000
    issued_at: int = 0
    salt: bytes = ZERO_HASH

    @property
    def struct(self):
        return tuple(self._replace(image=keccak(self.image.encode())))

    def signed_by(self, signer, leases, chain_id=None):
        return sign_typed(signer.private_key, "Sledger Leases", leases, "Quote", QUOTE_TYPE, self, chain_id)


class Money(NamedTuple):
    paid: int = 0
    fees: int = 0
    locked: int = 0
    penalty: int = 0


class Deployment(NamedTuple):
    market: object
    admissions: object
    leases: object
    rentals: object
    challenges: object


def deploy_parts(governance, ledger):
    """The Market must be what `governance` deploys next."""
    admissions = governance.deploy(project.Admissions, next_address(governance, 4), ledger)
    return (
        admissions,
        governance.deploy(project.Leases, admissions, LeaseTerms()),
        governance.deploy(project.Rentals, admissions, RentalTerms(), 1000),
        governance.deploy(project.Challenges, admissions),
    )


def deploy_market(governance, ledger, settlement, treasury):
    parts = deploy_parts(governance, ledger)
    market = governance.deploy(project.Market, settlement, *parts, MarketTerms(treasury.address))
    return Deployment(market, *parts)


def fund(market, dollar, account, amount):
    dollar.mint(account, amount, sender=account)
    dollar.approve(market, amount, sender=account)
    market.deposit(amount, sender=account)


def provide(market, core, operator):
    """Bonds, vouches for the keys that are listed now, and offers every GPU."""
    site = core.registry.getSite(SITE)
    fund(market, core.dollar, operator, BOND)
    market.addBond(SITE, BOND, site.key, site.revision, sender=operator)
    market.setOffer(SITE, MODEL, RATE, Policy(), NOTICE, "", sender=operator)


def sign_typed(secret, domain_name, contract, type_name, fields, values, chain_id=None):
    domain = {
        "name": domain_name,
        "version": "1",
        "chainId": chain_id or chain.chain_id,
        "verifyingContract": contract.address,
    }
    members = [dict(zip(("type", "name"), field.split(), strict=True)) for field in fields.split(",")]
    message = {member["name"]: value for member, value in zip(members, values, strict=True)}
    return Account.sign_message(encode_typed_data(domain, {type_name: members}, message), secret)


def ref_of(rule, number):
    return keccak(encode(["uint256", "address", "uint256"], [chain.chain_id, rule.address, number]))


def signed_tally(ledger, rule, number, first_hour, gpu_minutes, meter=METER, machine_id=MACHINE_IDS[0]):
    """As `claim` takes it."""
    tally = Tally(machine_id, ref_of(rule, number), first_hour, tuple(gpu_minutes), b"")
    return number, first_hour, list(gpu_minutes), meter.sign(tally.digest(domain_of(ledger)))


def leaf(evidence):
    record, _, index, proof = evidence.arguments
    return record, index, proof
