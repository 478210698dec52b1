import json
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sledger.protocol.codec import decode
from sledger.protocol.fields import ZERO_HASH, keccak, parse_hash, parse_id
from sledger.protocol.records import LeaseLine, SignedRecord, combine, lines_match
from sledger.protocol.tree import Tree, includes, leaf_hash
from sledger.protocol.units import MAX_RATE
from tests.contracts.helpers import line_structs, make_record, pack, record_struct
from tests.support.shared import ROOT, shared

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)

WORKED_HOUR = json.loads((ROOT / "tests/vectors/hour.json").read_text())["records"]


@pytest.fixture(scope="module")
def harness(project, governance):
    return governance.deploy(project.LibraryHarness)


def test_includes__rfc9162_vectors__agree(harness):
    cases = json.loads(shared("vectors/rfc9162.json").read_text())["cases"]
    assert {case["valid"] for case in cases} == {True, False}

    for case in cases:
        root, leaf, *proof = map(parse_hash, [case["root"], case["leafHash"], *case["proof"]])
        found = harness.includes(root, int(case["size"]), int(case["index"]), leaf, proof)
        assert found is case["valid"], case["case"]


def test_includes__inner_node_as_a_leaf__is_refused(harness):
    entries = [keccak(bytes([number])) for number in range(4)]
    root, left, right = Tree(entries).root, Tree(entries[:2]).root, Tree(entries[2:]).root

    # The same path is right for a tree of two, so it is the size that refuses it.
    assert harness.includes(root, 2, 0, left, [right])
    assert not any(harness.includes(root, 4, index, left, [right]) for index in range(4))
    assert not harness.includes(root, 4, 0, root, [])


@quick
@given(data=st.data(), size=st.integers(1, 70))
def test_includes__true_and_altered_proofs__agree_with_python(harness, data, size):
    entries = [keccak(bytes([number])) for number in range(size)]
    tree, index = Tree(entries), data.draw(st.integers(0, size - 1))
    proof = list(tree.proof(index))
    true = {
        "root": tree.root,
        "size": size,
        "index": index,
        "leaf": leaf_hash(entries[index]),
        "proof": proof,
    }
    faults = {
        "size": st.integers(0, 2 * size) | st.just(2**256 - 1),
        "index": st.integers(0, 2 * size),
        "leaf": st.sampled_from([entries[index], tree.root, *proof]),
        "proof": st.permutations(proof) | st.sampled_from([proof[1:], proof[:-1], [*proof, ZERO_HASH]]),
    }
    fault = data.draw(st.sampled_from(list(faults)))
    altered = true | {fault: data.draw(faults[fault])}

    assert harness.includes(*true.values())
    assert harness.includes(*altered.values()) == includes(**altered)


def matches(harness, lines, record):
    found = harness.matchRecord(line_structs(lines), record_struct(record))
    assert found == lines_match(lines, record)
    return found


def test_match_record__worked_hour__pairs_each_record_with_its_own_lines(harness):
    records = [decode(SignedRecord, json.dumps(entry["record"]), "record") for entry in WORKED_HOUR]
    leases = [
        [decode(LeaseLine, json.dumps(line), "line") for line in entry["leases"]] for entry in WORKED_HOUR
    ]
    assert sorted(map(len, leases)) == [0, 1, 2]

    for record_number, record in enumerate(records):
        for lines_number, lines in enumerate(leases):
            assert matches(harness, lines, record) is (lines_number == record_number)


LOW, HIGH = LeaseLine((1).to_bytes(32), 60, MAX_RATE), LeaseLine(b"\xff" * 32, 120, 0)
ILL_FORMED = {
    "unsorted": [HIGH, LOW],
    "ref twice": [LOW, LOW],
    "zero ref": [replace(LOW, tenant_ref=ZERO_HASH)],
    "no seconds": [replace(LOW, gpu_seconds=0), HIGH],
    "partial minutes": [replace(LOW, gpu_seconds=30), replace(HIGH, gpu_seconds=30)],
    "rate above the limit": [replace(LOW, rate_usdc_per_gpu_hour=MAX_RATE + 1), HIGH],
}


@pytest.mark.parametrize("fault", ILL_FORMED)
def test_match_record__committed_but_ill_formed_lines__do_not_match(harness, fault):
    assert matches(harness, [LOW, HIGH], make_record(0, lines=[LOW, HIGH]))
    assert not matches(harness, ILL_FORMED[fault], make_record(0, lines=ILL_FORMED[fault]))


def test_match_record__seconds_that_wrap_32_bits__do_not_match(harness):
    lines = [replace(line, gpu_seconds=2**32 // 60 * 60) for line in (LOW, HIGH)]

    assert not matches(
        harness, lines, make_record(0, lines=lines, gpu_seconds=combine(lines).gpu_seconds % 2**32)
    )


lease_lines = st.builds(
    LeaseLine,
    st.integers(1, 2**256 - 1).map(lambda number: number.to_bytes(32)),
    st.integers(1, 3840).map(lambda minutes: 60 * minutes),
    st.integers(0, MAX_RATE),
)
line_faults = st.sampled_from(
    [
        {"tenant_ref": ZERO_HASH},
        {"tenant_ref": HIGH.tenant_ref},
        {"gpu_seconds": 61},
        {"rate_usdc_per_gpu_hour": MAX_RATE},
        {"rate_usdc_per_gpu_hour": MAX_RATE + 1},
    ]
)
record_faults = st.sampled_from(["tenant_ref", "gpu_seconds", "rate_usdc_per_gpu_hour"])


@quick
@given(data=st.data(), lines=st.lists(lease_lines, max_size=5, unique_by=lambda line: line.tenant_ref))
def test_match_record__true_and_altered_lines__agree_with_python(harness, data, lines):
    lines = sorted(lines, key=lambda line: line.tenant_ref)
    record = make_record(0, lines=lines)
    assert matches(harness, lines, record)

    if lines and data.draw(st.booleans()):
        number = data.draw(st.integers(0, len(lines) - 1))
        lines[number] = replace(lines[number], **data.draw(line_faults))
        matches(harness, lines, make_record(0, lines=lines))
    else:
        field = data.draw(record_faults)
        wrong = keccak(b"other") if field == "tenant_ref" else getattr(record, field) + 1
        assert not matches(harness, lines, replace(record, **{field: wrong}))


def python_accepts(word):
    try:
        parse_id(word.rstrip(b"\0").decode("latin-1"))
    except ValueError:
        return False
    return True


def test_is_valid_id__each_edge_of_the_alphabet__agrees_with_python(harness):
    for char in "\0\n,-./09:@AZ[^_`az{\x7f":
        for word in pack(char + "a"), pack("a" * 31 + char):
            assert harness.isValidId(word) == python_accepts(word), word


@quick
@given(
    start=st.text("AZaz09._-", max_size=32).map(str.encode),
    middle=st.binary(max_size=1),
    end=st.sampled_from([b"", b"z"]),
)
@example(start=b"", middle=b"", end=b"")
@example(start=b"a", middle=b"\0", end=b"z")
@example(start=b"a" * 32, middle=b"", end=b"")
def test_is_valid_id__nearly_valid_words__agree_with_python(harness, start, middle, end):
    word = (start + middle + end)[:32].ljust(32, b"\0")

    assert harness.isValidId(word) == python_accepts(word)
