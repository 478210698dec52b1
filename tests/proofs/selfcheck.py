"""Holds `integers.py` to Z3's own bit-vectors, since a wrong rule there could prove something false."""

import random

import z3
from integers import Translation
from solver import with_meanings

WORD = z3.BitVecSort(256)
EVM = [z3.Function(f"f_evm_{name}_256", WORD, WORD, WORD) for name in ("bvmul", "bvudiv", "bvurem")]
ORDERS = [z3.ULE, z3.ULT, z3.UGE, z3.UGT, lambda a, b: a <= b, lambda a, b: a > b, lambda a, b: a == b]
BITS = {"a": 1, "b": 8, "c": 64, "d": 255}


def edge(rng, bits):
    return rng.choice([0, 1, 60, -60, -1, 2 ** (bits - 1), rng.getrandbits(bits)]) % 2**bits


def term(rng, depth):
    if depth == 0:
        return rng.choice([*(z3.BitVec(name, 256) for name in BITS), z3.BitVecVal(edge(rng, 256), 256)])
    a, b = term(rng, depth - 1), term(rng, rng.randrange(depth))
    cut, low = rng.choice([1, 8, 64, 200]), rng.choice([0, 1, 56])
    return rng.choice(
        [
            lambda: a + b,
            lambda: a + -1 * b,
            lambda: ~a,
            lambda: rng.choice(EVM)(a, b),
            lambda: EVM[1](EVM[0](a, b), a),
            lambda: z3.If(rng.choice(ORDERS)(a, b), a, b),
            lambda: z3.ZeroExt(256 - cut, z3.Extract(low + cut - 1, low, a)),
            lambda: z3.Concat(z3.Extract(255 - cut, 0, a), z3.Extract(255, 256 - cut, b)),
        ]
    )()


def check(cases=200):
    """Random terms at fixed inputs: the translation must admit the value that Z3 computes."""
    rng = random.Random(1)
    for _ in range(cases):
        claims = z3.Solver()
        for name, bits in BITS.items():
            word = z3.BitVec(name, 256)
            claims.add(word == z3.Concat(z3.BitVecVal(0, 256 - bits), z3.Extract(bits - 1, 0, word)))
        inputs = [(z3.BitVec(name, 256), z3.BitVecVal(edge(rng, bits), 256)) for name, bits in BITS.items()]
        claims.add(*(word == value for word, value in inputs))
        expression = term(rng, 3)
        probe = z3.Solver()
        probe.add(z3.BitVec("result", 256) == expression)
        meant = z3.parse_smt2_string(with_meanings(probe.to_smt2()))[0]
        exact = next(side for side in meant.children() if side.decl().name() != "result")
        claims.add(expression == z3.simplify(z3.substitute(exact, *inputs)))

        integers = z3.Then("simplify", "solve-eqs", "smt").solver()
        translation = Translation(claims.to_smt2())
        integers.from_string("\n".join(translation.lines + translation.hints))
        integers.set(timeout=10_000)
        if integers.check() != z3.sat:
            raise SystemExit(f"integers.py loses a model of:\n{claims.to_smt2()}")
