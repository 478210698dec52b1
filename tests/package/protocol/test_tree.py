from hashlib import sha256

import pytest

from sledger.protocol.tree import Tree, includes, leaf_hash, root_of

ENTRIES = [bytes([number]) * 32 for number in range(13)]


@pytest.mark.parametrize("size", range(14))
def test_root_of__each_size__agrees_with_pymerkle(size):
    assert root_of(ENTRIES[:size]) == Tree(ENTRIES[:size]).root


def test_root_of__no_machines__is_the_hash_of_nothing():
    assert root_of([]) == sha256(b"").digest()


@pytest.mark.parametrize("index", [0, 5, 12])
def test_includes__proof_cut_short_or_padded__fails(index):
    tree, leaf = Tree(ENTRIES), leaf_hash(ENTRIES[index])
    proof = tree.proof(index)

    assert includes(tree.root, 13, index, leaf, proof)
    for wrong in ((), proof[:-1], proof[1:], (*proof, tree.root), proof[::-1]):
        assert not includes(tree.root, 13, index, leaf, wrong)


def test_includes__inner_node_passed_as_a_leaf__fails():
    left, right = root_of(ENTRIES[:2]), root_of(ENTRIES[2:4])

    assert not includes(root_of(ENTRIES[:4]), 4, 0, left, [right])


def test_includes__tree_of_one__has_only_index_zero():
    leaf = leaf_hash(ENTRIES[0])

    assert [index for index in (-1, 0, 1) if includes(root_of(ENTRIES[:1]), 1, index, leaf, [])] == [0]
