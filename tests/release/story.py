"""Three simulated sites run for three and a half hours, and leave one of everything that users store.

SIM-1 is invoiced, SIM-2 is on the market, and SIM-3 keeps its custodian's data in PostgreSQL.
"""

import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

from tests.release.stage import NODE_URL, Stage, address, seconds, secret, write, write_keystore
from tests.support.postgres import postgres_server

MINUTE, HOUR = 60, 3600
FIRST_HOUR = seconds("2026-09-28T22:00")
# The custodians stop after minute 11 of the fourth hour, and the meters after minute 24.
LAST_HOUR = FIRST_HOUR + 3 * HOUR
END = LAST_HOUR + 24 * MINUTE + 30

METERS = {"meter-a": 1, "meter-b": 1, "meter-m": 2, "meter-p": 3}
DATABASES = ("custodian", "index", "allocations")
_PEOPLE = ("governance", "operator", "tenant", "owner", "renter", "stranger")
_GPUS = " ".join(f"--gpu GPU-simulated-{number}" for number in range(4))


def tell(archive):
    """Run it in the current folder, and pack that into `archive`."""
    with Stage() as stage:
        postgres = stage.enter_context(postgres_server())
        stage.ports["postgres"] = postgres.port
        for name in DATABASES:
            postgres.execute(f"CREATE DATABASE {name}")
        for path, text in tomllib.loads(Path(__file__).with_name("typed.toml").read_text()).items():
            write(path, stage.fill(text))
            Path(path).chmod(0o755 if text.startswith("#!") else 0o644)
        anvil = stage.start_chain(seconds("2026-09-27T10:00"), "--dump-state", "chain.json")
        _deploy(stage)
        _configure(stage)
        _open_for_business(stage)
        _run(stage)
        _pay_and_audit(stage)
        for database in ("allocations/ledger.db", "postgresql://sledger@127.0.0.1:@postgres/allocations"):
            _allocate(stage, database)
        for name in DATABASES:
            dump = subprocess.check_output(
                ["pg_dump", "--no-owner", "--inserts", postgres.url(name)], text=True
            )
            # These lines are for psql, and a driver can run the rest.
            write(f"postgres/{name}.sql", re.sub(r"(?m)^\\(un)?restrict .*\n", "", dump))
        anvil.terminate()
        anvil.wait()
        _pack(stage, archive)


def _deploy(stage):
    for name in (*_PEOPLE, "agent", "keeper", "custodian-1", "custodian-1b", "custodian-2", "custodian-3"):
        stage.rpc("anvil_setBalance", address(name), hex(10**20))
    for name in _PEOPLE:
        write_keystore(f"keys/{name}.json", name)
    options = "--network http://127.0.0.1:@chain --market --governance @governance --treasury @governance"
    command = [
        "ape",
        "run",
        "deploy",
        *stage.fill(options).split(),
        "--out",
        Path("deployment.json").absolute(),
    ]
    subprocess.run(command, cwd=Path(sys.prefix).parent, check=True)
    stage.do("ownership accept", by="governance")
    for number in (1, 2, 3):
        site, key = f"SIM-{number}", f"custodian-{number}"
        write_keystore(f"{key}/custodian.json", key)
        stage.do(
            f"site add {site} --operator @operator --key @{key} --first-hour 2026-09-28T22", by="governance"
        )
        stage.do(f"key accept {site} --keystore {key}/custodian.json")
        stage.do(f"machine enrol {site} {site}.csv", by="governance")
    stage.do("keygen keystore keys/made-by-keygen.json")


def _configure(stage):
    for number in (1, 2, 3):
        folder = f"custodian-{number}"
        stage.do(f"custodian init --config {folder}/custodian.toml --site SIM-{number}")
        stage.edit(
            f"{folder}/custodian.toml",
            f"""
            listen = "127.0.0.1:@{folder}"
            monitor = "127.0.0.1:@{folder}-monitor"
            bundles = "../bundles"
            drain_seconds = 60
            supplement_seconds = 0
            """,
        )
    stage.edit(
        "custodian-3/custodian.toml", 'database = "postgresql://sledger@127.0.0.1:@postgres/custodian"'
    )
    write_keystore("custodian-1/next.json", "custodian-1b")
    with Path("custodian-1/custodian.toml").open("a") as file:
        file.write('\n[[key]]\nkeystore = "next.json"\npassword_file = "password.txt"\n')

    def agree(number, account, options):
        line = f"contract add {account}.txt --account {account} {options} --json"
        return stage.do(f"{line} --config custodian-{number}/custodian.toml")["salt"]

    write("research.salt", agree(1, "research", "--rate 0.90 --from 2026-09-28"))
    agree(1, "studio", "--rate 1.25 --from 2026-09-28")
    stage.do("contract end studio 2026-09-29T01 --config custodian-1/custodian.toml")
    agree(1, "studio", "--rate 1.10 --from 2026-09-29T01 --name renewed")
    agree(3, "research", "--rate 0.7992 --from 2026-09-28")

    for folder, number in METERS.items():
        write(f"{folder}/meter.key", f"{secret(folder).hex()}\n")
        stage.do(
            f"meter init --config {folder}/meter.toml --machine SIM-{folder[-1].upper()} {_GPUS}"
            f" --custodian http://127.0.0.1:@custodian-{number} --monitor 127.0.0.1:@{folder}"
        )
        uuids = [f"GPU-simulated-{gpu}" for gpu in range(4)]
        stage.edit(
            f"{folder}/meter.toml",
            f"""
            deployment = "../deployment.json"
            gpus = {{source = "dcgm", url = "http://127.0.0.1:@devices", uuids = {uuids}}}
            holders = {{key_file = "../custodian-{number}/holders.key", file = "holders.json"}}
            """,
        )
        shutil.copy("holders.json", folder)
    stage.edit("meter-a/meter.toml", 'bmc = {url = "http://127.0.0.1:@devices"}')
    stage.edit("meter-m/meter.toml", 'holders = {source = "market", rpc = "http://127.0.0.1:@chain"}')
    shutil.copy("meter-b/meter.toml", "meter-b/meter-cut-off.toml")
    stage.edit("meter-b/meter-cut-off.toml", 'custodian = "http://127.0.0.1:@nowhere"')

    for role in ("agent", "keeper"):
        write_keystore(f"node/{role}.json", role)
    stage.do(f"node init --config node/node.toml --site SIM-2 --machine SIM-M --url {NODE_URL}")
    stage.edit(
        "node/node.toml",
        """
        listen = "127.0.0.1:@node"
        monitor = "127.0.0.1:@node-monitor"
        bundles = "../bundles"
        poll_seconds = 0.3
        keeper_seconds = 3600
        requests_per_second = 1000
        [[machine]]
        id = "SIM-M"
        gpu_memory_gib = 48
        cores_per_gpu = 1
        memory_mib_per_gpu = 256
        launcher = ["./launcher"]
        """,
        without=["kubo"],
    )


def _open_for_business(stage):
    stage.do(
        "settlement set-terms SIM-1 --owner @owner --power-payee @operator --tariff 0.11 --max-wh 4000"
        " --fee-payee @governance --fee 15",
        by="governance",
    )
    stage.set_time(FIRST_HOUR - 30)
    for person in ("tenant", "operator", "renter"):
        stage.do("vault mint 1000", by=person)
    stage.do("vault deposit 600", by="operator")
    stage.do("vault deposit 100 --permit", by="renter")


def _run(stage):
    def sample(hour, minutes):
        stage.sample(METERS, *(FIRST_HOUR + hour * HOUR + minute * MINUTE for minute in minutes))
        stage.set_time(stage.now + 20)

    def post(hour):
        """Its last sample is the first of the next hour."""
        sample(hour + 1, range(4))
        for number in (1, 2, 3):
            stage.wait_for_post(f"custodian-{number}", FIRST_HOUR + (hour + 1) * HOUR)
        stage.do("market keep SIM-2 --bundles bundles", by="stranger")

    def restart_meter_b(file):
        meter_b.close()
        meter_b.enter_context(stage.meter("meter-b", file))

    rent = "rent --image busybox --yes --no-shell --json --for"
    with ExitStack() as services:
        custodians, meter_b = (services.enter_context(ExitStack()) for _ in range(2))
        for number in (1, 2, 3):
            custodians.enter_context(stage.custodian(f"custodian-{number}"))
        for folder in METERS:
            (meter_b if folder == "meter-b" else services).enter_context(stage.meter(folder))

        sample(0, [0])
        stage.do("bond add SIM-2 500", by="operator")
        stage.do("bond agent SIM-2 @agent", by="operator")
        stage.do("offer set SIM-2 'NVIDIA L40S' --capacity 4 --rate 0.7992", by="operator")
        services.enter_context(stage.service("node run --config node/node.toml", "node"))
        stage.wait_for_offer()
        stage.with_passkey(f"{rent} 1h", by="renter")
        stage.with_passkey("shell 1 --wallet @renter -- true")
        stage.do("rental book SIM-M --gpus 1 --term 1h --max-total 1", by="renter")
        sample(0, range(1, 20))
        stage.do("access revoke 1", by="renter")
        stage.do("lease end 1", by="renter")
        stage.wait_for_delivery(METERS)
        restart_meter_b("meter-cut-off.toml")
        sample(0, range(20, 60))
        post(0)

        restart_meter_b("meter.toml")
        stage.wait_for_batch("custodian-1", 1)
        stage.do("key rotate SIM-1 @custodian-1b", by="governance")
        stage.do("machine inspect SIM-A intact --note 'A simulated visit'", by="operator")
        stage.do("rental book SIM-M --gpus 1 --term 6h --max-total 5", by="renter")
        stage.do("access open 3 --image busybox", by="renter")
        sample(1, range(4, 60))
        post(1)

        stage.wait_for_workspace(3)
        stage.with_passkey("shell 3 --wallet @renter -- true")
        sample(2, range(4, 45))
        stage.wait_for_delivery(METERS)
        restart_meter_b("meter-cut-off.toml")
        sample(2, range(45, 60))
        post(2)

        stage.with_passkey(f"{rent} 2h", by="renter")
        sample(3, range(4, 12))
        stage.wait_for_delivery(METERS.keys() - {"meter-b"})
        custodians.close()
        sample(3, range(12, 25))
        stage.set_time(END)
    quote = "lease quote SIM-M --renter @renter --image busybox --for 10m --out quote.json"
    stage.do(quote, by="operator")


def _pay_and_audit(stage):
    stage.do("settlement pay SIM-1 9 --day 2026-09-28", by="tenant")
    stage.do("settlement pay SIM-1 2 --day 2026-09-29", by="tenant")
    stage.do("settlement close SIM-1", by="stranger")
    for index in ("index.db", "postgresql://sledger@127.0.0.1:@postgres/index"):
        for site in ("SIM-1", "SIM-2", "SIM-3"):
            stage.do(f"audit {site} --bundles bundles --jobs 1 --index {index}")


def _allocate(stage, database):
    def do(line):
        return stage.do(f"allocations {line} --db {database}")

    do("import allocations/intervals.csv allocations/events.ndjson")
    do("configure --timezone Europe/Berlin --period-length day")
    do("run --until 2026-09-29T00:30Z")
    do("close 2026-09-28")
    do("import allocations/late.csv")
    do("run --until 2026-09-29T00:30Z")
    signed = "2026-09-28 --author finance --reason 'Reported late'"
    do(f"adjust accept {signed} --tenant research")
    do(f"adjust decline {signed} --resource vm-5")
    kind = urlsplit(database).scheme or "sqlite"
    write(f"allocations/{kind}.token", do("token add research"))


def _pack(stage, archive):
    for path in Path().rglob("*.toml"):
        path.write_text(stage.blank(path.read_text()))
    for path in [*Path().glob("*.err"), *Path().glob("*.out"), Path("clock")]:
        path.unlink()

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=END, deep=False)

    with tarfile.open(archive, "w:xz", format=tarfile.GNU_FORMAT, preset=9) as packed:
        for path in sorted(Path().iterdir()):
            packed.add(path, filter=anonymous)
