"""The changes that are tried at each node of the syntax tree."""

from collections.abc import Iterator
from dataclasses import dataclass

from .solc import Json
from .syntax import has_effects, span_of, type_of

STATEMENTS = {"ExpressionStatement", "EmitStatement", "RevertStatement", "Return", "Break", "Continue"}
BOUNDARIES = {"<": "<=", "<=": "<", ">": ">=", ">=": ">"}
EQUALITIES = {"==": "!=", "!=": "=="}
ARITHMETIC = {"+": "-", "-": "+", "*": "/", "/": "*", "%": "/"}
BITWISE = {"&": "|", "|": "&", "^": "|", "<<": ">>", ">>": "<<"}
ASSIGNMENTS = {"+=": ["-=", "="], "-=": ["+=", "="], "|=": ["="], "&=": ["|="], "<<=": [">>="]}
SWAPS = BOUNDARIES | EQUALITIES | ARITHMETIC | BITWISE
OPPOSITES = {"min": "max", "max": "min"}


@dataclass(frozen=True)
class Change:
    node: Json
    text: str
    # A condition at a boolean node, without which the change makes no difference there.
    witness: tuple[Json, str] | None = None


@dataclass(frozen=True)
class Operators:
    source: bytes
    declarations: dict[int, Json]

    def changes(self, node: Json, parent: Json) -> Iterator[Change]:
        kind = node["nodeType"]
        if kind in STATEMENTS and parent["nodeType"] != "ForStatement":
            # The compiler refuses a storage pointer that is never set.
            if not self._sets_pointer(node):
                yield Change(node, "")
        elif kind in ("YulExpressionStatement", "YulAssignment", "YulIf"):
            yield Change(node, "")
        elif kind == "BinaryOperation":
            yield from self._binary(node)
        elif kind == "Assignment":
            for operator in ASSIGNMENTS.get(node["operator"], []):
                yield Change(node, self._joined(node["leftHandSide"], operator, node["rightHandSide"]))
        elif kind == "UnaryOperation" and node["operator"] in ("!", "~", "-"):
            yield Change(node, self.text(node["subExpression"]))
        elif kind == "Conditional":
            yield from (self._forced(node["condition"], value) for value in (True, False))
        elif kind == "IfStatement" and not _is_guard(node):
            yield self._forced(node["condition"], True)
        elif kind == "MemberAccess" and node["memberName"] in OPPOSITES and "t_function" in type_of(node):
            yield Change(node, f"{self.text(node['expression'])}.{OPPOSITES[node['memberName']]}")
        elif text := self._other_value(node):
            yield Change(node, text, self._compared(node, parent, text))

    def text(self, node: Json) -> str:
        return self.source[slice(*span_of(node))].decode()

    def _sets_pointer(self, statement: Json) -> bool:
        if statement["nodeType"] == "Return":
            returned = self.declarations[statement["functionReturnParameters"]]["parameters"]
            return any(each["storageLocation"] == "storage" for each in returned)
        return type_of(statement.get("expression", {}).get("leftHandSide", {})).endswith("_storage_ptr")

    def _binary(self, node: Json) -> Iterator[Change]:
        left, operator, right = node["leftExpression"], node["operator"], node["rightExpression"]
        if operator in ("&&", "||"):
            # A test that needs each operand also tells the two operators apart.
            for operand in (left, right):
                if operand.get("operator") != operator:
                    yield self._forced(operand, operator == "&&")
        elif operator in SWAPS:
            witness = _witness(node, self._joined(left, "==", right)) if operator in BOUNDARIES else None
            swapped = f"({self.text(left)}) {SWAPS[operator]} ({self.text(right)})"
            plain = self._joined(left, SWAPS[operator], right)
            # The bitwise operators differ in precedence.
            yield Change(node, f"({swapped})" if operator in ("&", "|", "^") else plain, witness)

    def _forced(self, node: Json, value: bool) -> Change:
        text = str(value).lower()
        return Change(node, text, _witness(node, f"({self.text(node)}) != {text}"))

    def _other_value(self, node: Json) -> str | None:
        kind = node["nodeType"]
        if kind == "Literal" and node["kind"] == "bool":
            return "false" if node["value"] == "true" else "true"
        if kind == "YulLiteral":
            return str(int(node["value"], 0) + 1)
        if kind == "Literal" and node["kind"] == "number":
            return str(int(type_of(node).split("_")[2]) + 1)
        declared = self.declarations.get(node.get("referencedDeclaration", 0), {})
        if kind == "Identifier" and declared.get("constant") and type_of(node).startswith("t_uint"):
            is_largest = declared["value"].get("memberName") == "max"
            return f"({node['name']} {'-' if is_largest else '+'} 1)"
        return None

    def _compared(self, node: Json, parent: Json, text: str) -> tuple[Json, str] | None:
        if parent.get("operator") not in BOUNDARIES | EQUALITIES:
            return None
        sides = parent["leftExpression"], parent["rightExpression"]
        left, right = (text if side is node else self.text(side) for side in sides)
        return _witness(parent, f"({self.text(parent)}) != ({left} {parent['operator']} {right})")

    def _joined(self, left: Json, operator: str, right: Json) -> str:
        return f"{self.text(left)} {operator} {self.text(right)}"


def _witness(node: Json, condition: str) -> tuple[Json, str] | None:
    return None if has_effects(node) else (node, condition)


def _is_guard(statement: Json) -> bool:
    """Forcing one of these would fail every call, which says nothing about the tests."""
    body = statement["trueBody"]
    return bool(body.get("statements", [body])[0]["nodeType"] == "RevertStatement")
