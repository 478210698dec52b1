"""A rehearsal: a local chain with the contracts on it, funded keys, and a clock that you move."""

import fcntl
import os
import shlex
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from sqlalchemy import select

from sledger.chain.contracts import Contracts
from sledger.chain.deployment import write_deployment
from sledger.chain.signers import create_keystore
from sledger.custodian.config import CustodianConfig
from sledger.custodian.schema import meters
from sledger.custodian.status import open_database
from sledger.demo.chain import DevChain, start_anvil
from sledger.demo.workload import GPUS, MODEL
from sledger.errors import InputError
from sledger.protocol.units import HOUR, MINUTE, hour_name, hour_of
from sledger.system.clock import file_clock
from sledger.system.files import read_text, reporting, write_atomically
from sledger.system.secrets import create_token, read_password
from sledger.system.typed import parse_time

# A new site's first hour is then the last of a month, which can be invoiced at once.
START = parse_time("2026-09-30T22:30Z")
TEST_DOLLARS = 1_000_000 * 10**6
ROLES = ("governance", "issuer", "tenant", "owner")

_LOG, _PID = "chain.log", "chain.pid"
_MACHINES = 6
# How long a meter or the custodian is waited for, before it is taken to be stopped.
_PATIENCE_SECONDS = 30


def start(folder: Path, port: int) -> str:
    """Gives the chain's URL. The chain outlives this process."""
    if not shutil.which("anvil"):
        raise InputError("A rehearsal needs Foundry's anvil. `make setup` installs it, in .venv/bin.")
    with reporting(folder, "write"):
        folder.mkdir(parents=True, exist_ok=True)
        if any(path.name != _LOG for path in folder.iterdir()):
            state = "is running there" if _is_running(folder) else "needs an empty folder"
            raise InputError(
                f"{folder}: a rehearsal {state}. Name another folder, or stop and delete this one."
            )
        log = (folder / _LOG).open("wb")
    with log:
        # anvil inherits the lock, which therefore says whether the saved process id is still its own.
        fcntl.flock(log, fcntl.LOCK_EX)
        process, url = start_anvil(START, log, port, start_new_session=True, cwd=folder)
    try:
        write_atomically(folder / _PID, b"%d\n" % process.pid)
        _furnish(folder.absolute(), url)
    except BaseException:
        process.terminate()
        raise
    return url


def stop(folder: Path) -> None:
    if not _is_running(folder):
        raise InputError(f"{folder}: no rehearsal is running there. Name the folder that it was started in.")
    os.kill(int(read_text(folder / _PID)), signal.SIGTERM)
    _wait_until(lambda: not _is_running(folder))


def _is_running(folder: Path) -> bool:
    try:
        with (folder / _LOG).open("rb") as log:
            fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _furnish(folder: Path, url: str) -> None:
    chain, password_file = DevChain.running_at(url), folder / "password.txt"
    # The chain's time stands still too, so the reader may take as long as it likes.
    chain.node.ask("anvil_setBlockTimestampInterval", 0)
    create_token(password_file)
    keys = {role: create_keystore(folder / f"{role}.json", read_password(password_file)) for role in ROLES}
    for key in keys.values():
        chain.fund(key.address)
    contracts = chain.deploy(keys["governance"], market=True)
    deployment = replace(contracts.deployment, clock_file=folder / "clock")
    fund(Contracts(chain.node, deployment), keys["tenant"].address)
    write_deployment(folder / "deployment.json", deployment)

    variables = {
        "SLEDGER_DEPLOYMENT": folder / "deployment.json",
        "SLEDGER_RPC": url,
        "SLEDGER_PASSWORD_FILE": password_file,
        **{role.upper(): key.address for role, key in keys.items()},
    }
    rows = [f"CR-{n:02},{GPUS},{MODEL},SIMULATED-{n}\n" for n in range(1, _MACHINES + 1)]
    files = {
        ".gitignore": "*\n",
        "clock": f"{START}\n",
        "machines.csv": "".join(["machine_id,gpus,model,serials\n", *rows]),
        "agreement.txt": "A simulated agreement: the account research rents GPUs by the hour.\n",
        "activate": "".join(f"export {name}={shlex.quote(str(value))}\n" for name, value in variables.items())
        + f"cd {shlex.quote(str(folder))}\n",
    }
    for name, text in files.items():
        write_atomically(folder / name, text.encode())


def fund(contracts: Contracts, address: str) -> None:
    _clock_file(contracts)
    chain = DevChain(contracts.node)
    chain.fund(address)
    chain.transact(contracts.settlement.token().functions.mint(address, TEST_DOLLARS))


def now(contracts: Contracts) -> int:
    return int(file_clock(_clock_file(contracts), contracts.deployment.chain_id).now())


def set_time(contracts: Contracts, to: int) -> None:
    """The chain goes first, since the custodian closes an hour only when both have left it."""
    path = _clock_file(contracts)
    DevChain(contracts.node).advance_to(to)
    write_atomically(path, b"%d\n" % to)


def live_through(contracts: Contracts, config: CustodianConfig, until: int) -> Iterator[str]:
    """Moves on by a minute whenever the site's meters have sent the last one, and tells what happens."""
    site, stopped = config.site, set[str]()
    machines = contracts.registry.machines(site).values()
    with closing(open_database(config, contracts.domain)) as database:

        def unheard(minute: int) -> set[str]:
            with database.reading() as db:
                heard = set(db.scalars(select(meters.c.machine_id).where(meters.c.heard_at >= minute)))
            stopped.difference_update(heard)
            serving = {each.machine_id for each in machines if each.serves(site, hour_of(minute))}
            return serving - heard - stopped

        while (moment := now(contracts)) < until:
            if not _wait_until(lambda: not unheard(moment - moment % MINUTE)):
                stopped |= (silent := unheard(moment - moment % MINUTE))
                names = " ".join(sorted(silent))
                yield f"No sample came from {names}. Check that the meters and the custodian are running."
            set_time(contracts, moment := min(until, moment - moment % MINUTE + MINUTE))
            if moment % HOUR == 0 and moment > contracts.registry.site(site).first_hour:
                # With a meter missing, the custodian may wait for the clock.
                posted = _wait_until(
                    lambda: contracts.ledger.next_hour(site) >= moment, 3 if stopped else _PATIENCE_SECONDS
                )
                state = "posted" if posted else "not posted yet"
                yield f"The hour {hour_name(moment - HOUR)} of {site} is {state}."


def _clock_file(contracts: Contracts) -> Path:
    if contracts.deployment.clock_file is None or not contracts.node.is_development:
        raise InputError("This deployment is not a rehearsal's. Start one with `sledger rehearsal start`.")
    return contracts.deployment.clock_file


def _wait_until(is_done: Callable[[], bool], seconds: float = _PATIENCE_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
