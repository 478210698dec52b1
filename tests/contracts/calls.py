"""Sends and reads without Ape's slower ways, and reads refusals without sending anything."""

from contextlib import contextmanager
from functools import cache

from ape import chain, project
from ape.contracts import ContractContainer
from eth_abi import decode

from sledger.protocol.fields import keccak, to_address
from tests.contracts.helpers import logged, undone_afterwards


@contextmanager
def clock_stopped():
    with undone_afterwards():
        chain.provider.make_request("anvil_setBlockTimestampInterval", [0])
        yield
        chain.provider.make_request("anvil_removeBlockTimestampInterval", [])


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
    names += ("Settlement", "Payouts", "Invoices", "Deposit")
    errors = (error for name in names for error in project.get_contract(name).contract_type.errors)
    return {keccak(error.selector.encode())[:4]: error for error in errors}
