"""The solver command that Halmos runs: Z3 over the integers first, then on the bit-vectors."""

import subprocess
import sys
from pathlib import Path

from integers import Translation

# Z3's arithmetic core, whether to give it the hints, and its seconds. Each is slow on different queries.
ATTEMPTS = [(6, False, 1), (6, True, 2), (2, True, 2), (6, False, 8), (6, True, 8)]
BIT_VECTOR_SECONDS = 20

# Halmos leaves these uninterpreted.
MEANINGS = {
    "bvmul": "(bvmul x y)",
    "bvudiv": "(ite (= y (_ bv0 256)) y (bvudiv x y))",
    "bvurem": "(ite (= y (_ bv0 256)) y (bvurem x y))",
}


def z3(script, seconds, *options):
    """The verdict, and what follows it. An error ahead of the verdict takes its place."""
    command = [Path(sys.executable).with_name("z3"), "-in", f"-T:{seconds}", *options]
    output = subprocess.run(command, input=script, text=True, capture_output=True).stdout
    verdict, _, rest = output.partition("\n")
    return "unknown" if verdict == "timeout" else verdict, rest


def with_meanings(query):
    word = "(_ BitVec 256)"
    for name, meaning in MEANINGS.items():
        query = query.replace(
            f"(declare-fun f_evm_{name}_256 ({word} {word}) {word})",
            f"(define-fun evm_{name}_256 ((x {word}) (y {word})) {word} {meaning})",
        ).replace(f"f_evm_{name}_256", f"evm_{name}_256")
    return query


def on_bit_vectors(query, pins=""):
    script = with_meanings(query).replace("(set-logic QF_AUFBV)", "")
    return z3(script.replace("(check-sat)", f"{pins}(check-sat)"), BIT_VECTOR_SECONDS)


def on_integers(query):
    """An answer to the query, or None."""
    translation = Translation(query)
    inputs = translation.inputs
    questions = [f"(eval {word.text} :completion true)" for word in inputs.values()]
    for core, hinted, seconds in ATTEMPTS:
        claims = translation.lines + (translation.hints if hinted else [])
        script = "\n".join([*claims, "(check-sat-using (then simplify solve-eqs smt))", *questions])
        verdict, values = z3(script, seconds, f"smt.arith.solver={core}")
        if verdict == "unsat":
            return verdict, ""
        if verdict == "sat":
            # A counterexample counts only if the query itself accepts it.
            pins = "".join(
                f"(assert (= {name} (_ bv{value} {word.width})))"
                for (name, word), value in zip(inputs.items(), values.split(), strict=True)
            )
            answer = on_bit_vectors(query, pins)
            return answer if answer[0] == "sat" else None
    return None


def solve(query):
    # OpenZeppelin's `min` and `max` are made of exclusive ors, which only bit-vectors can follow.
    suits_integers = "bvmul" in query or "f_evm_" in query
    answer = on_integers(query) if suits_integers and "bvxor" not in query else None
    return answer or on_bit_vectors(query)


if __name__ == "__main__":
    print(*solve(Path(sys.argv[1]).read_text()), sep="\n")
