"""Passes each finding on once, or again if that failed half-way."""

from collections.abc import Callable
from typing import Any

import requests
from sqlalchemy import exists

from sledger.audit.site.index import Index
from sledger.audit.site.report import in_range, read_findings
from sledger.audit.site.results import Finding
from sledger.audit.site.schema import findings, notified
from sledger.errors import UnreachableError
from sledger.protocol.units import count
from sledger.system.http import origin

PRINTED, WEBHOOK = "printed", "webhook"

_AT_ONCE = 100
_KEY = ("site", "batch", "hour_start", "machine_id", "level", "cause")


def tell_news(
    index: Index, channel: str, tell: Callable[[list[Finding]], None], site: str, since: int, until: int
) -> None:
    told = exists().where(
        notified.c.channel == channel, *(notified.c[name] == findings.c[name] for name in _KEY)
    )
    while True:
        with index.reading() as db:
            news = list(read_findings(db, *in_range(site, since, until), ~told, most=100 * _AT_ONCE))
        if not news:
            return
        marked: set[tuple[object, ...]] = set()
        for start in range(0, len(news), _AT_ONCE):
            tell(page := news[start : start + _AT_ONCE])
            keys = {(site, *each[:5]) for each in page} - marked
            marked |= keys
            with index.changing() as db:
                for key in keys:
                    db.execute(notified.insert(), dict(zip(_KEY, key, strict=True), channel=channel))


def post_findings(url: str, site: str, news: list[Finding]) -> None:
    # Chat services show `text` as markup, so it holds nothing from a bundle.
    text = f"Audit of {site}: {count(len(news), 'new finding')}. The worst: {news[0].level}, {news[0].cause}."
    body: dict[str, Any] = {"site": site, "text": text, "findings": [each.fields() for each in news]}
    try:
        with requests.post(url, json=body, timeout=20, allow_redirects=False, stream=True) as answer:
            failure = None if 200 <= answer.status_code < 300 else f"HTTP {answer.status_code}"
    except requests.RequestException as error:
        failure = type(error).__name__
    if failure:
        raise UnreachableError(
            f"The webhook at {origin(url)} did not take the findings ({failure}). Check its URL."
        )
