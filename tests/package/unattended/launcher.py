"""Runs the real command in a process that a test can kill at a chosen step, and that says what it signs."""

import json
import os
import pkgutil
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path

from sledger.cli import main
from sledger.protocol.records import signed_values

# From sample to receipt. Each can be a trap on its way in and on its way out.
STEPS = {
    "meter": [
        "meter.sources:Sources.observe",
        "meter.buffer:Buffer.append",
        "meter.buffer:Buffer.end_hour",
        "meter.courier:Uplink.send",
        "meter.buffer:Buffer.acknowledge",
    ],
    "custodian": [
        "custodian.intake:Intake.take",
        "custodian.inbox:extend_chains",
        "custodian.custodian:close_hour",
        "custodian.closing:freeze",
        "chain.signers:LocalSigner.sign_record",
        "bundles.writing:proof_file",
        "bundles.writing:folder_cid",
        "custodian.frozen:note_build",
        "bundles.kubo:Kubo._import",
        "custodian.archive:Archive.publish",
        "chain.signers:LocalSigner.sign_transaction",
        "chain.sending:Sender._send",
        "custodian.posts:Witness.require_own",
        "custodian.supplements:Supplements.freeze_batch",
        "custodian.frozen:note_supplemented",
        "custodian.custodian:settle",
        "custodian.inbox:drop_chains",
    ],
}
# A trap too, in the middle of a transaction.
MARK = "custodian.custodian:set_mark"


def limit_files(pid, *, full):
    """While full, every write to a file fails."""
    size = 0 if full else resource.RLIM_INFINITY
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def launch():
    """Takes the place of `sledger ROLE run`."""
    role, traps = sys.argv[1], os.environ["TRAPS"]
    limit_files(0, full=os.environ["DISK"] == "full")
    _around("chain.signers:LocalSigner.sign_record", before=_note_signing)
    _around("meter.buffer:Buffer.acknowledge", before=_note_receipt)
    _around("meter.buffer:Buffer.append", after=_note_sample)
    for step in [*STEPS[role], MARK]:
        _around(step, *(_trap(traps, f"{side} {step}") for side in ("before", "after")))
    main()


def _around(step, before=None, after=None):
    module, _, path = step.partition(":")
    holder, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"sledger.{module}:{holder}")
    original = getattr(owner, name)

    def wrapped(*arguments, **keywords):
        if before:
            before(*arguments)
        result = original(*arguments, **keywords)
        if after:
            after(*arguments)
        return result

    setattr(owner, name, wrapped)


def _trap(traps, name):
    def spring(*_):
        for action in (signal.SIGKILL, signal.SIGSTOP):
            with suppress(FileNotFoundError):
                Path(traps, f"{action.name} {name}").unlink()
                _note(event="trapped", step=name, action=action.name)
                signal.raise_signal(action)

    return spring


def _note(**fields):
    os.write(2, json.dumps(fields).encode() + b"\n")


def _note_signing(_, record, *__):
    _note(
        event="signing",
        what=[record.TYPE, record.machine_id, record.hour_start],
        content=repr(signed_values(record)),
    )


def _note_receipt(_, hour_start, receipt, *__):
    _note(event="receipt", hour=hour_start, count=receipt.count)


def _note_sample(_, hour_start, signed, *__):
    _note(event="sampled", time=hour_start + 60 * signed.sample.minute)
