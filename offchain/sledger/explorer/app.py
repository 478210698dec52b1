"""The explorer's routes. A page's path, under /api/v1, gives the same data as JSON."""

import asyncio
import json
import mimetypes
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from aiohttp import web

from sledger.audit import schema
from sledger.audit.events import site_events
from sledger.audit.findings import of_machine, read_findings
from sledger.audit.index import Index, read_entries
from sledger.audit.report import Standing
from sledger.audit.statements import MACHINE_COLUMNS, read_prices
from sledger.bundles.sources import Source
from sledger.chain.contracts import Contracts
from sledger.errors import InputError, SledgerError
from sledger.explorer import market, views
from sledger.explorer.live import Live, for_visitors, image_type
from sledger.explorer.rendering import render
from sledger.explorer.views import Fields, NotFoundError
from sledger.protocol.fields import format_cid, parse_cid, parse_id
from sledger.protocol.listings import Machine
from sledger.system.clock import DEVELOPMENT_CHAINS
from sledger.system.tables import to_csv
from sledger.system.typed import parse_hour, parse_month
from sledger.system.web import Handler, Workers, application, in_background

T = TypeVar("T")
_View = Callable[[web.Request], Fields | web.StreamResponse]

_API = "/api/v1"
_MAX_UPLOAD_BYTES = 64 * 1024
_HISTORY_COLUMNS = ("time", "event", "status", "intact", "note", "serials", "photos", "transaction")
_MAY_LOAD = "style-src 'self'; script-src 'self'; img-src 'self'; form-action 'self'"
_FAILURES = {
    404: "There is no such page.",
    413: "That is over 64 KiB, and a record is under 1 KiB. Choose a machine's own file.",
    500: "Something went wrong here. It says nothing about the records.",
}
# Listed, so that no name that a stranger asks for reaches the disk.
_STATIC = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
_UPLOAD = web.RequestKey("upload", bytes)


class Explorer:
    def __init__(
        self,
        index: Index,
        contracts: Contracts,
        source: Source,
        *,
        simulated: bool = False,
        checks_at_once: int = 8,
    ) -> None:
        self._index, self._contracts, self._live = index, contracts, Live(contracts, source)
        self._checks_at_once = checks_at_once
        domain = contracts.domain
        self._about = {
            "chainId": domain.chain_id,
            "ledger": domain.ledger,
            "simulated": simulated,
            "market": contracts.has_market,
            "development": domain.chain_id in DEVELOPMENT_CHAINS,
        }

    @contextmanager
    def serving(self, host: str, port: int) -> Iterator[int]:
        app = application(
            explain=self._explain, max_body=_MAX_UPLOAD_BYTES, may_load=_MAY_LOAD, private=False
        )
        # Apart, so that a slow gateway holds up no page that needs only the index.
        quick, slow = Workers(app, 4, _busy), Workers(app, self._checks_at_once, _busy)
        record = "/records/{id}/{hour}"
        for prefix in ("", _API):
            app.router.add_get(f"{prefix}/sites" if prefix else "/", self._route("sites", self._sites, quick))
            app.router.add_get(prefix + "/sites/{id}", self._route("site", self._site, quick))
            app.router.add_get(prefix + "/machines/{id}", self._route("machine", self._machine, quick))
            app.router.add_get(
                prefix + "/machines/{id}/photos/{cid}", self._route("photos", self._photos, slow)
            )
            app.router.add_get(prefix + record, self._route("record", self._record, slow))
            app.router.add_post(prefix + "/check", self._route("check", self._check, slow))
            app.router.add_get(prefix + "/prices", self._route("prices", self._prices, slow))
            app.router.add_get(prefix + "/receipts", self._route("receipts", self._receipts, slow))
            app.router.add_get(prefix + "/rentals", self._route("rentals", self._rentals, slow))
            app.router.add_get(
                prefix + "/rentals/{id:[1-9][0-9]{0,17}}", self._route("rental", self._rental, slow)
            )
        app.router.add_get("/check", self._route("check", lambda _: {}, quick))
        app.router.add_get("/machines/{id}/{table:statement|history}.csv", self._route("", self._csv, quick))
        app.router.add_get(
            "/machines/{id}/photos/{cid}/{number:[0-9]{1,3}}", self._route("", self._photo, slow)
        )
        app.router.add_get(record + "/{kind:record|proof|samples}.json", self._route("", self._file, slow))
        app.router.add_get("/static/{name}", _static)
        with closing(self._live), in_background(app, host, port, "--listen") as bound:
            yield bound

    def _route(self, page: str, view: _View, workers: Workers) -> Handler:
        def answer(request: web.Request) -> web.StreamResponse:
            found = view(request)
            return self._respond(request, page, found) if isinstance(found, dict) else found

        async def handle(request: web.Request) -> web.StreamResponse:
            if request.method == "POST":
                request[_UPLOAD] = await _read_upload(request)
            return await workers.run(partial(answer, request))

        return handle

    def _respond(self, request: web.Request, page: str, fields: Fields, status: int = 200) -> web.Response:
        if request.path.startswith(f"{_API}/"):
            return web.json_response(fields, status=status, dumps=partial(json.dumps, default=str))
        return web.Response(
            text=render(page, fields | {"about": self._about}), status=status, content_type="text/html"
        )

    def _explain(self, request: web.Request, error: SledgerError | web.HTTPError) -> web.Response:
        if isinstance(error, SledgerError):
            status, message = {NotFoundError: 404, InputError: 400}.get(type(error), 502), for_visitors(error)
        else:
            status, message = error.status, _FAILURES.get(error.status, str(error.text))
        return self._respond(
            request, "check" if request.path == "/check" else "error", {"error": message}, status
        )

    def _sites(self, _: web.Request) -> Fields:
        with self._index.reading() as db:
            return views.sites(db)

    def _site(self, request: web.Request) -> Fields:
        after = _parsed(parse_id, request.query["after"]) if "after" in request.query else ""
        with self._index.reading() as db:
            return views.site(db, _id(request), _month(request), after)

    def _machine(self, request: web.Request) -> Fields:
        with self._index.reading() as db:
            return views.machine(db, _id(request), _month(request))

    def _prices(self, _: web.Request) -> Fields:
        now, offers = self._contracts.node.time(), market.offers(self._contracts)
        with self._index.reading() as db:
            return {"prices": [price.fields() for price in read_prices(db, now).values()], "offers": offers}

    def _receipts(self, request: web.Request) -> Fields:
        return market.receipts(self._contracts, _before(request))

    def _rentals(self, request: web.Request) -> Fields:
        return market.rentals(self._contracts, _before(request))

    def _rental(self, request: web.Request) -> Fields:
        return market.rental(self._contracts, int(request.match_info["id"]))

    def _csv(self, request: web.Request) -> web.Response:
        machine, table = self._machine(request), request.match_info["table"]
        if table == "statement":
            columns = ["month", "audit", *(name for names in MACHINE_COLUMNS.values() for name in names)]
            text = to_csv(columns, [machine | machine["statement"]] if machine["statement"] else [])
        else:
            text = to_csv(
                _HISTORY_COLUMNS, [dict.fromkeys(_HISTORY_COLUMNS) | event for event in machine["history"]]
            )
        name = f"{machine['machineId']}-{machine['month'] if table == 'statement' else table}.csv"
        headers = {"Content-Disposition": f'attachment; filename="{name}"'}
        return web.Response(
            body=text.encode("utf-8-sig"), content_type="text/csv", charset="utf-8", headers=headers
        )

    def _record(self, request: web.Request) -> Fields:
        machine, hour_start, batch = self._machine_hour(request)
        columns = schema.entries.c
        with self._index.reading() as db:
            entries = read_entries(
                db, columns.machine_id == machine.machine_id, columns.hour_start == hour_start
            )
            findings = read_findings(db, *of_machine(machine.machine_id, hour_start, hour_start + 1))
            remarks = [each.fields() for each in findings if max(each.batch, 0) == batch]
        indexed = next((each for each in entries if each.batch == batch), None)
        later = sorted(each for each in entries if each.batch > batch)
        return self._live.record(machine, hour_start, batch, indexed) | {
            "findings": remarks,
            "supplementBatches": [each.batch for each in later if not (batch or each.reason)],
            "correctionBatches": [
                each.batch for each in later if each.reason and each.standing == Standing.GOOD
            ],
        }

    def _file(self, request: web.Request) -> web.Response:
        body = self._live.file(*self._machine_hour(request), request.match_info["kind"])
        return web.Response(body=body, content_type="application/json")

    def _check(self, request: web.Request) -> Fields:
        return self._live.upload(request[_UPLOAD])

    def _photos(self, request: web.Request) -> Fields:
        photos = [
            {"name": ascii(path.name)[1:-1], "isImage": bool(image_type(path))}
            for path in self._photo_files(request)
        ]
        return {"machineId": _id(request), "cid": _cid(request), "photos": photos}

    def _photo(self, request: web.Request) -> web.Response:
        files, number = self._photo_files(request), int(request.match_info["number"])
        if number >= len(files):
            raise NotFoundError("That folder has no such photo.")
        kind = image_type(files[number])
        headers = {"Cache-Control": "max-age=86400"} if kind else {"Content-Disposition": "attachment"}
        return web.Response(
            body=files[number].read_bytes(), content_type=kind or "application/octet-stream", headers=headers
        )

    def _photo_files(self, request: web.Request) -> list[Path]:
        """Only what the operator logged is ever fetched."""
        cid = _cid(request)
        with self._index.reading() as db:
            machine = views.require_machine(db, _id(request))
            events = site_events(db, schema.events.c.machine_id == machine.machine_id)
        if all(event.get("photos") != cid for event in events):
            raise NotFoundError(f"No photos of {machine.machine_id} were logged under that CID.")
        return self._live.photos(machine.site, cid)

    def _machine_hour(self, request: web.Request) -> tuple[Machine, int, int]:
        batch = request.query.get("batch", "0")
        if not re.fullmatch("[0-9]{1,9}", batch):
            raise InputError("batch: write the number of a batch of supplements or corrections.")
        with self._index.reading() as db:
            machine = views.require_machine(db, _id(request))
        return machine, _parsed(parse_hour, request.match_info["hour"]), int(batch)


async def _static(request: web.Request) -> web.Response:
    if path := _STATIC.get(request.match_info["name"]):
        return web.Response(body=path.read_bytes(), content_type=mimetypes.guess_type(path)[0])
    raise web.HTTPNotFound


def _busy() -> web.HTTPError:
    return web.HTTPServiceUnavailable(text="The explorer is busy. Try again in a moment.")


async def _read_upload(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(30):
            if request.content_type != "multipart/form-data":
                return await request.read()
            file = (await request.post()).get("record")
    except web.HTTPRequestEntityTooLarge:
        raise
    except Exception:
        # aiohttp has no one error for a malformed form, and even asserts.
        file = None
    if not isinstance(file, web.FileField):
        raise InputError("No file came. Choose a record's file, and send it again.")
    with file.file:
        return file.file.read()


def _id(request: web.Request) -> str:
    return _parsed(parse_id, request.match_info["id"])


def _cid(request: web.Request) -> str:
    return format_cid(_parsed(parse_cid, request.match_info["cid"]))


def _month(request: web.Request) -> tuple[int, int] | None:
    return _parsed(parse_month, request.query["month"]) if "month" in request.query else None


def _before(request: web.Request) -> int | None:
    before = request.query.get("before")
    if before is not None and not re.fullmatch("[0-9]{1,18}", before):
        raise InputError("before: write the number of a lease or a rental.")
    return None if before is None else int(before)


def _parsed(parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise InputError(f"The address is wrong: {error}.") from None
