"""The SHA-256 Merkle tree of RFC 9162, with zero-based indexes."""

from collections.abc import Sequence
from hashlib import sha256

from pymerkle import InmemoryTree


class Tree:
    def __init__(self, entries: Sequence[bytes]) -> None:
        self._tree = InmemoryTree()
        self._tree.append_entries(entries)
        self.root: bytes = self._tree.get_root()

    def proof(self, index: int) -> tuple[bytes, ...]:
        # pymerkle counts from one, and its path holds the leaf's own hash too.
        path: list[bytes] = self._tree.prove_inclusion(index + 1).path
        path.remove(self._tree.get_leaf(index + 1))
        return tuple(path)


def root_of(entries: Sequence[bytes]) -> bytes:
    """The root of `Tree(entries)`, several times as fast."""
    level = [leaf_hash(entry) for entry in entries] or [sha256().digest()]
    while len(level) > 1:
        odd_one = level[-1:] if len(level) % 2 else []
        pairs = zip(level[::2], level[1::2], strict=False)
        level = [sha256(b"\x01" + left + right).digest() for left, right in pairs] + odd_one
    return level[0]


def leaf_hash(entry: bytes) -> bytes:
    return sha256(b"\x00" + entry).digest()


def includes(root: bytes, size: int, index: int, leaf: bytes, proof: Sequence[bytes]) -> bool:
    """Whether `proof` leads from `leaf`, at `index` in a tree of `size` leaves, to `root`."""
    if not 0 <= index < size:
        return False
    node, used, last = leaf, 0, size - 1
    while last:
        is_right_child = index % 2 == 1
        # A left child at the end of its level has no sibling, and moves up as it is.
        if is_right_child or index != last:
            if used == len(proof):
                return False
            pair = proof[used] + node if is_right_child else node + proof[used]
            node = sha256(b"\x01" + pair).digest()
            used += 1
        index, last = index // 2, last // 2
    return used == len(proof) and node == root
