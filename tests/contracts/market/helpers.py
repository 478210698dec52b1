"""Deploys the market, signs as a wallet does, and reads refusals without sending anything."""

from functools import cache
from typing import NamedTuple

from ape import chain, project
from ape.contracts import ContractContainer
from eth_abi import decode, encode
from eth_account import Account
from eth_account.messages import encode_typed_data

from sledger.protocol.fields import ZERO_HASH, keccak, to_address
from sledger.protocol.signing import Key
from sledger.protocol.tallies import Tally
from sledger.protocol.units import DAY, HOUR
from tests.contracts.helpers import MACHINE, MACHINE_IDS, SITE, domain_of, logged, pack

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


def next_address(account, ahead=0):
    return account.get_deployment_address(account.nonce + ahead)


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


def now():
    return int(chain.provider.make_request("eth_getBlockByNumber", ["latest", False])["timestamp"], 16)


def send_quickly(method, *arguments, sender):
    """Sends with no signature and reads no receipt, for a test that needs hundreds of transactions."""
    data = "0x" + bytes(method.encode_input(*arguments)).hex()
    call = {"from": sender.address, "to": method.contract.address, "data": data, "gas": hex(10**7)}
    chain.provider.make_request("eth_sendTransactionSync", [call])


def events(receipt, name):
    return [plain(values) for event, *values in logged(receipt) if event == name]


def plain(value):
    """Ape's structs, as nested tuples."""
    if hasattr(value, "items"):
        value = [item for _, item in value.items()]
    return tuple(map(plain, value)) if isinstance(value, list | tuple) else value


def refusal(method, *arguments, sender=None, gas=None):
    """The name and inputs of the error that a call or a deployment would revert with now, or None.

    Ape traces each failed transaction, which is slow, and does not decode the errors of a view.
    """
    call = {"from": sender.address} if sender else {}
    if gas:
        call["gas"] = hex(gas)
    if isinstance(method, ContractContainer):
        data = method.contract_type.get_deployment_bytecode() + method.constructor.encode_input(*arguments)
    else:
        call["to"], data = method.contract.address, method.encode_input(*arguments)
    call["data"] = "0x" + bytes(data).hex()
    answer = chain.provider.web3.provider.make_request("eth_call", [call, "latest"])
    if "error" not in answer:
        return None
    reason = bytes.fromhex(answer["error"]["data"][2:])
    assert reason[:4] in _errors(), answer["error"]
    error = _errors()[reason[:4]]
    inputs = decode([each.canonical_type for each in error.inputs], reason[4:])
    return error.name, *(to_address(bytes.fromhex(v[2:])) if isinstance(v, str) else v for v in inputs)


@cache
def _errors():
    names = ("Market", "Admissions", "Leases", "Rentals", "Challenges", "Registry", "TestDollar")
    errors = (error for name in names for error in project.get_contract(name).contract_type.errors)
    return {keccak(error.selector.encode())[:4]: error for error in errors}
