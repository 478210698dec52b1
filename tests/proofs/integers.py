"""Restates a bit-vector query over the integers, where products and quotients are tractable.

Every model of the query gives a model of the result, so "unsat" carries over. A term with no rule here
becomes a free variable, so "sat" does not.
"""

import re
from collections import namedtuple
from contextlib import suppress

# `text` lies in [low, high] and is congruent to the bit-vector modulo 2**width. Reducing it only where the
# value matters keeps 2**256 out of most sums and products.
Word = namedtuple("Word", "text low high width")

ORDERS = {"le": "<=", "lt": "<", "ge": ">=", "gt": ">"}
CONNECTIVES = {"and", "or", "not", "=>", "xor"}


def parse(text):
    """The S-expressions of `text`, as nested tuples."""
    stack = [[]]
    for token in re.findall(r"[()]|[^\s()]+", re.sub(r"(?m)^;.*", "", text)):
        if token == "(":
            stack.append([])
        elif token == ")":
            done = tuple(stack.pop())
            stack[-1].append(done)
        else:
            stack[-1].append(token)
    return stack[0]


def number(value):
    return str(value) if value >= 0 else f"(- {-value})"


def constant(value, width):
    return Word(number(value), value, value, width)


class UnsupportedError(Exception):
    """A term has a sort or an operation whose width is not known here."""


class Translation:
    def __init__(self, query):
        self.lines = []
        self.hints = []
        self.inputs = {}
        self._names = {}
        self._factors = {}
        self._widths = {}
        self._rising = {}
        commands = parse(query)
        for command in commands:
            if command[0] == "declare-fun" and command[3][:2] == ("_", "BitVec"):
                self._widths[command[1]] = int(command[3][2])
        claims = [command[1] for command in commands if command[0] == "assert"]
        self._bits = dict(filter(None, map(_narrowed, claims)))
        for claim in claims:
            # Leaving an assertion out, such as one on an array, can only add models.
            with suppress(UnsupportedError):
                self.lines.append(f"(assert {self._term(claim, {})})")

    def _term(self, term, scope):
        if isinstance(term, str):
            if term in scope:
                return scope[term]
            if term in ("true", "false"):
                return term
            if term not in self._widths:
                raise UnsupportedError(term)
            width = self._widths[term]
            self.inputs[term] = self._free(term, 2 ** self._bits.get(term, width) - 1, width)
            return self.inputs[term]
        head, *rest = term
        if head == "_":
            return constant(int(rest[0].removeprefix("bv")), int(rest[1]))
        if head == "let":
            return self._term(rest[1], scope | {name: self._term(value, scope) for name, value in rest[0]})
        return self._apply(head, [self._term(argument, scope) for argument in rest])

    def _apply(self, operation, args):
        first, last = args[0], args[-1]
        match operation:
            case ("_", "extract", high, low):
                width = int(high) - int(low) + 1
                return self._shifted(first, int(low))._replace(width=width)
            case ("_", "zero_extend", bits):
                return self._unsigned(first)._replace(width=first.width + int(bits))
            case "concat":
                for word in args[1:]:
                    width = first.width + word.width
                    above = self._product(self._unsigned(first), constant(2**word.width, width))
                    first = self._sum(above, self._unsigned(word))._replace(width=width)
                return first
            case "bvadd":
                for word in args[1:]:
                    first = self._sum(self._nearest(first), self._nearest(word))
                return first
            case "bvmul" | "f_evm_bvmul_256":
                for word in args[1:]:
                    first = self._product(self._nearest(first), self._nearest(word))
                return first
            case "bvnot":
                minus_one = constant(-1, first.width)
                return self._sum(self._product(first, minus_one), minus_one)
            case "f_evm_bvudiv_256":
                return self._divide(self._unsigned(first), self._unsigned(last))[0]
            case "f_evm_bvurem_256":
                return self._divide(self._unsigned(first), self._unsigned(last))[1]
            case "ite" if isinstance(last, Word):
                return self._choice(*args)
            case "=" | "distinct" if isinstance(first, Word):
                return self._truth(operation, [self._unsigned(word).text for word in args])
            case str() if order := re.fullmatch("bv([us])(le|lt|ge|gt)", operation):
                floor = 0 if order[1] == "u" else -(2 ** (first.width - 1))
                return self._truth(ORDERS[order[2]], [self._reduced(word, floor).text for word in args])
            case _ if operation in CONNECTIVES | {"=", "distinct", "ite"}:
                return self._truth(operation, args)
            case _ if operation in self._widths or operation in ("bvand", "bvor", "bvxor"):
                width = self._widths.get(operation) or first.width
                return self._free((operation, *args), 2**width - 1, width)
        raise UnsupportedError(operation)

    def _name(self, text, sort):
        if text not in self._names:
            self._names[text] = f"t{len(self._names)}"
            self.lines.append(f"(define-fun {self._names[text]} () {sort} {text})")
        return self._names[text]

    def _truth(self, operation, args):
        return self._name(f"({operation} {' '.join(args)})", "Bool")

    def _word(self, text, low, high, width):
        return constant(low, width) if low == high else Word(self._name(text, "Int"), low, high, width)

    def _free(self, key, high, width):
        if key not in self._names:
            name = self._names[key] = f"t{len(self._names)}"
            self.lines.append(f"(declare-const {name} Int) (assert (<= 0 {name} {high}))")
        return Word(self._names[key], 0, high, width)

    def _sum(self, a, b):
        if a.low == a.high == 0:
            return b._replace(width=a.width)
        return self._word(f"(+ {a.text} {b.text})", a.low + b.low, a.high + b.high, a.width)

    def _product(self, a, b):
        corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
        for bit, other in ((a, b), (b, a)):
            if (bit.low, bit.high) == (0, 1):
                return self._choice(f"(= {bit.text} 1)", other, constant(0, 0))._replace(width=a.width)
        word = self._word(f"(* {' '.join(sorted([a.text, b.text]))})", min(corners), max(corners), a.width)
        self._factors[word.text, a.text], self._factors[word.text, b.text] = b, a
        if a.low != a.high and b.low != b.high:
            for fixed, argument in ((a, b), (b, a)):
                if fixed.low >= 0:
                    self._rises(("*", fixed.text), argument.text, word.text)
        return word

    def _choice(self, condition, a, b):
        text = f"(ite {condition} {a.text} {b.text})"
        return self._word(text, min(a.low, b.low), max(a.high, b.high), a.width)

    def _shifted(self, word, bits):
        if bits == 0:
            return word
        return self._word(f"(div {word.text} {2**bits})", word.low >> bits, word.high >> bits, word.width)

    def _divide(self, a, b):
        """The quotient and the remainder. Both are zero if `b` is, as in the EVM."""
        zero = constant(0, a.width)
        # Solidity checks a product for overflow by dividing it by a factor.
        if factor := self._factors.get((a.text, b.text)):
            return self._choice(f"(= {b.text} 0)", zero, factor)._replace(width=a.width), zero
        quotient = self._free(("div", a, b), a.high // max(b.low, 1), a.width)
        rest = self._free(("mod", a, b), min(a.high, max(b.high - 1, 0)), a.width)
        q, r = quotient.text, rest.text
        exact = f"(and (= {a.text} (+ (* {q} {b.text}) {r})) (< {r} {b.text}))"
        self.lines.append(f"(assert (ite (= {b.text} 0) (= {q} {r} 0) {exact}))")
        self._rises(("div", b.text), a.text, q)
        return quotient, rest

    def _rises(self, function, argument, value):
        """Tells Z3 that a product or a quotient keeps order, which it is slow to find for itself."""
        known = self._rising.setdefault(function, {})
        if argument not in known:
            for other, its_value in known.items():
                for order in ("<=", ">="):
                    hint = f"(=> ({order} {argument} {other}) ({order} {value} {its_value}))"
                    self.hints.append(f"(assert {hint})")
            known[argument] = value

    def _nearest(self, word):
        """Halmos writes a subtraction as a product with 2**256 - 1."""
        return self._reduced(word, -(2 ** (word.width - 1))) if word.low == word.high else word

    def _unsigned(self, word):
        return self._reduced(word, 0)

    def _reduced(self, word, floor):
        """The same bit-vector, as the integer in [floor, floor + 2**width)."""
        size = 2**word.width
        first, last = (word.low - floor) // size, (word.high - floor) // size
        if first == last == 0:
            return word
        moved = self._sum(word, constant(-first * size, word.width))
        if first == last:
            return moved
        text = f"(+ (mod (- {word.text} {number(floor)}) {size}) {number(floor)})"
        if last == first + 1:
            text = f"(ite (< {moved.text} {floor + size}) {moved.text} (- {moved.text} {size}))"
        return self._word(text, floor, floor + size - 1, word.width)


def _narrowed(claim):
    """The input and its bits, if `claim` is the ABI decoder's check that its other bits are zero."""
    scope = {}

    def inline(term):
        return scope.get(term, term) if isinstance(term, str) else tuple(map(inline, term))

    while claim[0] == "let":
        scope |= {name: inline(value) for name, value in claim[1]}
        claim = claim[2]
        # The check binds at most two names, and inlining more can take exponential space.
        if len(scope) > 2:
            return None
    match inline(claim):
        case ("=", name, ("concat", ("_", "bv0", _), (("_", "extract", top, "0"), same))) if same == name:
            return name, int(top) + 1
    return None
