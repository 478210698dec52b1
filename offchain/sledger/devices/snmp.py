"""SNMP v2c and v3: blocking requests to an agent within one deadline."""

import asyncio
import re
import socket
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

from pyasn1.error import PyAsn1Error
from pyasn1.type import univ
from pysnmp.error import PySnmpError
from pysnmp.hlapi.v3arch import asyncio as hlapi
from pysnmp.proto import errind
from pysnmp.smi.view import MibViewController

from sledger.devices.snmp_agent import AUTH_PROTOCOLS, PRIVACY_PROTOCOLS, Agent
from sledger.errors import InputError, UnreachableError
from sledger.system.secrets import read_password

_DEADLINE_SECONDS = 10
_RETRY_SECONDS = 2
_RETRIES = 2
# Small enough that an answer fits one Ethernet frame.
_VALUES_PER_REQUEST = 24


class Session:
    """Requests to one agent. OIDs are dotted numbers, and one that the agent lacks is left out."""

    def __init__(self, agent: Agent, runner: asyncio.Runner, arguments: tuple[Any, ...]) -> None:
        self._agent, self._runner, self._arguments = agent, runner, arguments
        self._deadline = runner.get_loop().time() + _DEADLINE_SECONDS

    def identifier(self, oid: str) -> str | None:
        value = self._get([oid]).get(oid)
        return str(value) if isinstance(value, univ.ObjectIdentifier) else None

    def numbers(self, oids: Sequence[str]) -> dict[str, Decimal]:
        values: dict[str, Any] = {}
        for start in range(0, len(oids), _VALUES_PER_REQUEST):
            values |= self._get(oids[start : start + _VALUES_PER_REQUEST])
        return {oid: number for oid, value in values.items() if (number := _number(value)) is not None}

    def column(self, oid: str) -> dict[str, Decimal | None]:
        """The numbers in one column of a table, by row."""
        rows: dict[str, Decimal | None] = {}
        last = oid
        while True:
            request = hlapi.bulk_cmd(*self._arguments, 0, _VALUES_PER_REQUEST, _query(last), lookupMib=False)
            answer = self._run(request)
            for last, value in answer.items():
                if not last.startswith(f"{oid}.") or isinstance(value, hlapi.EndOfMibView):
                    return rows
                rows[last.removeprefix(f"{oid}.")] = _number(value)
            if not answer:
                return rows

    def _get(self, oids: Sequence[str]) -> dict[str, Any]:
        return self._run(hlapi.get_cmd(*self._arguments, *map(_query, oids), lookupMib=False))

    def _run(self, request: Coroutine[Any, Any, Any]) -> dict[str, Any]:
        seconds = self._deadline - self._runner.get_loop().time()
        try:
            failure, status, _, values = self._runner.run(asyncio.wait_for(request, seconds))
        except TimeoutError:
            raise _failed(self._agent, f"took more than {_DEADLINE_SECONDS} s to answer") from None
        except (PySnmpError, PyAsn1Error, OSError) as error:
            # The library's own message can quote a community or a key.
            raise _failed(self._agent, f"could not be asked ({type(error).__name__})") from None
        if isinstance(failure, errind.RequestTimedOut):
            raise _failed(self._agent, "did not answer, which is also how wrong credentials can look")
        if failure or status:
            raise _failed(self._agent, f"refused the request ({failure or status.prettyPrint()})")
        return {str(oid): value for oid, value in values}


@contextmanager
def connect(agent: Agent, community: str | None = None) -> Iterator[Session]:
    """This runs an event loop of its own, so asynchronous callers need a thread for it."""
    credentials = _user(agent) if agent.user else _community(agent, community)
    with asyncio.Runner() as runner, _engine() as engine:
        # By default asyncio logs a datagram that cannot be decoded, and a community travels in the clear.
        runner.get_loop().set_exception_handler(lambda loop, context: None)
        context = hlapi.ContextData(contextName=(agent.context or "").encode())
        yield Session(agent, runner, (engine, credentials, runner.run(_target(agent)), context))


@contextmanager
def _engine() -> Iterator[Any]:
    engine = hlapi.SnmpEngine()
    # Or else each engine would load its own MIBs twice.
    engine.cache["mibViewController"] = MibViewController(engine.get_mib_builder())
    try:
        yield engine
    finally:
        engine.close_dispatcher()


async def _target(agent: Agent) -> Any:
    try:
        # IPv4 sorts first: of a name's two addresses, it is the one that a PDU surely listens on.
        family, *_, address = min(socket.getaddrinfo(*agent.host_port, type=socket.SOCK_DGRAM))
        kind = hlapi.UdpTransportTarget if family == socket.AF_INET else hlapi.Udp6TransportTarget
        return await kind.create(address[:2], timeout=_RETRY_SECONDS, retries=_RETRIES)
    except (OSError, UnicodeError, PySnmpError):
        raise UnreachableError(
            f"{agent.address}: no host has that name. Check its spelling, or give the IP address."
        ) from None


def _community(agent: Agent, community: str | None) -> Any:
    if community is None:
        community = read_password(agent.community_file) if agent.community_file else "public"
    if not community:
        source = agent.community_file or agent.address
        raise InputError(f"{source}: the SNMP community is empty. Give the device's read community.")
    return hlapi.CommunityData(community.encode(errors="surrogateescape"))


def _user(agent: Agent) -> Any:
    auth, privacy = _password(agent.auth_password_file), _password(agent.privacy_password_file)
    return hlapi.UsmUserData(
        (agent.user or "").encode(),
        authKey=auth,
        privKey=privacy,
        authProtocol=getattr(hlapi, AUTH_PROTOCOLS[agent.auth_protocol or "sha"]),
        privProtocol=getattr(hlapi, PRIVACY_PROTOCOLS[agent.privacy_protocol or "aes"]),
    )


def _password(path: Path | None) -> bytes | None:
    if path is None:
        return None
    password = read_password(path).encode()
    if len(password) < 8:
        raise InputError(f"{path}: an SNMPv3 password has at least 8 characters. Check what the file holds.")
    return password


def _query(oid: str) -> Any:
    return hlapi.ObjectType(hlapi.ObjectIdentity(oid))


def _number(value: Any) -> Decimal | None:
    if isinstance(value, univ.Integer):
        return Decimal(int(value))
    # Some devices send decimals as text.
    if isinstance(value, univ.OctetString) and re.fullmatch(rb" *-?[0-9]+(\.[0-9]+)? *", bytes(value)):
        return Decimal(bytes(value).decode())
    return None


def _failed(agent: Agent, what: str) -> UnreachableError:
    login = "the user, its passwords and protocols, the context" if agent.user else "the community"
    version = "v3" if agent.user else "v2c"
    return UnreachableError(
        f"{agent.address} {what}. Check the address, {login}, "
        f"and that the device allows SNMP {version} from this machine."
    )
