"""Takes the samples that a listed meter signed, and nothing else."""

import secrets
from collections.abc import Sequence
from functools import partial

from sledger.custodian.store import Store, StoredChain
from sledger.protocol.listings import Machine
from sledger.protocol.samples import InvalidSampleError, Sample, SampleChain
from sledger.protocol.signing import Domain, recover
from sledger.protocol.units import MINUTE, hour_of
from sledger.protocol.uplink import Receipt, SignedSample, Upload

# How far a meter's clock may run ahead of the custodian's.
_MAX_LEAD = 2 * MINUTE
_RUN = secrets.token_hex(8)


def take(store: Store, domain: Domain, machine: Machine | None, upload: Upload, now: float) -> Receipt:
    """Store the valid samples that continue the machine's hour. Calls for one machine must not overlap."""
    hour_start = upload.hour_start
    answer = partial(Receipt, time=now, run=_RUN, oldest_held=None)
    if machine is None or hour_start != hour_of(hour_start) or not machine.serves(machine.site, hour_start):
        return answer(0, False, "the Registry does not list this machine at this site in that hour")
    if hour_start > now + _MAX_LEAD:
        return answer(0, False, "the hour has not begun; check both clocks")

    chain = SampleChain(domain, machine.machine_id, hour_start, machine.gpus)
    meter = machine.meter_key_at(hour_start)
    held = store.chain(machine.machine_id, hour_start, meter) or StoredChain(chain.start(), False, None)
    repeated = held.head.length - upload.offset
    if repeated < 0:
        return answer(held.head.length, held.ended, "earlier samples are missing; send them first")
    if repeated and _contradicts(store, upload, held):
        return answer(upload.offset, False, "other samples of this hour were signed first")

    added, reached, refused = _follow(chain, held, upload.samples[repeated:], meter, now)
    if upload.end and not refused and not reached.ended:
        if recover(chain.checkpoint(reached.head, ended=True), upload.end) == meter:
            reached = StoredChain(reached.head, True, upload.end)
        else:
            refused = f"the listed meter {meter} did not sign the hour's end"
    if reached != held:
        store.extend_chain(machine.machine_id, hour_start, meter, added, reached)
    return answer(reached.head.length, reached.ended, refused)


def _contradicts(store: Store, upload: Upload, held: StoredChain) -> bool:
    stored = store.samples(upload.machine_id, upload.hour_start, held.head.length)[upload.offset :]
    return any(
        sent is None or sent.sample != sample for sent, sample in zip(upload.samples, stored, strict=False)
    )


def _follow(
    chain: SampleChain, held: StoredChain, offered: Sequence[SignedSample | None], meter: str, now: float
) -> tuple[list[Sample], StoredChain, str | None]:
    """Follow the chain up to the first sample that is not acceptable, and say why that one is not."""
    added: list[Sample] = []
    for signed in offered:
        try:
            held = _extend(chain, held, signed, meter, now)
        except InvalidSampleError as error:
            return added, held, f"sample {held.head.length}: {error}"
        assert signed is not None
        added.append(signed.sample)
    return added, held, None


def _extend(
    chain: SampleChain, held: StoredChain, signed: SignedSample | None, meter: str, now: float
) -> StoredChain:
    if held.ended:
        raise InvalidSampleError("the meter has ended this hour")
    if signed is None:
        raise InvalidSampleError("it is malformed or a reading is out of range")
    if chain.hour_start + signed.sample.minute * MINUTE > now + _MAX_LEAD:
        raise InvalidSampleError("its minute has not begun; check both clocks")
    head = chain.extend(held.head, signed.sample)
    if recover(chain.checkpoint(head, ended=False), signed.signature) != meter:
        raise InvalidSampleError(f"the listed meter {meter} did not sign it")
    return StoredChain(head, False, signed.signature)
