"""The custodian's signed transactions: where they are kept, and what is logged of them."""

from dataclasses import dataclass

from sqlalchemy import select

from sledger.chain.fees import gwei
from sledger.chain.sending import Attempt, Request
from sledger.custodian import metrics
from sledger.custodian.database import Database
from sledger.custodian.schema import transactions
from sledger.protocol.units import DAY
from sledger.system import log


@dataclass(frozen=True)
class Transactions:
    database: Database

    def last(self, sender: str, nonce: int) -> Attempt | None:
        query = select(transactions).filter_by(sender=sender, nonce=nonce)
        with self.database.reading() as db:
            row = db.execute(query.order_by(transactions.c.max_fee.desc())).first()
        return Attempt(*row) if row else None

    def add(self, attempt: Attempt) -> None:
        column = transactions.c
        # So that the newest try of a nonce is the one with the highest fee.
        given_up = (column.nonce == attempt.nonce) & (column.max_fee >= attempt.max_fee)
        mined = (column.nonce < attempt.nonce) & (column.signed_at < attempt.signed_at - DAY)
        with self.database.writing() as db:
            db.execute(transactions.delete().where(column.sender == attempt.sender, given_up | mined))
            db.execute(transactions.insert(), attempt._asdict())


def log_attempt(request: Request, attempt: Attempt, last: Attempt | None) -> None:
    metrics.TRANSACTIONS.inc()
    event, verb = ("bumped", "Outbid the last try of") if last else ("sent", "Sent")
    message = f"{verb} {request.name} as {attempt.hash}, with nonce {attempt.nonce}"
    log.info(event, f"{message}, at up to {gwei(attempt.max_fee)} gwei.", transaction=attempt.hash)
