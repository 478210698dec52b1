// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {MerkleTree} from "../../contracts/libraries/MerkleTree.sol";
import {Proof, VM} from "./Proof.sol";

/// @dev Stands in for SHA-256, on which Halmos 0.3.3 fails with a sort mismatch. To Halmos, Keccak is an
/// unknown function with no collisions, which is the assumption that these proofs need.
contract IdealHash {
    fallback(bytes calldata input) external returns (bytes memory) {
        return abi.encode(keccak256(input));
    }
}

contract TreeSubject {
    function leafHash(bytes32 entry) external view returns (bytes32) {
        return MerkleTree.leafHash(entry);
    }

    function includes(bytes32 root, uint256 size, uint256 index, bytes32 leaf, bytes32[] calldata path)
        external
        view
        returns (bool)
    {
        return MerkleTree.includes(root, size, index, leaf, path);
    }
}

/// @custom:halmos --loop 9 --array-lengths path={0,1,2,3,4}
contract TreeProofs is Proof {
    uint256 private constant MAX_SIZE = 8;
    uint256 private constant MAX_DEPTH = 3;
    /// @dev `prove.py` puts this address in place of the precompile's, in its copy of the library.
    address private constant HASH = address(0x5256);
    address private immutable SUBJECT = address(new TreeSubject());

    function setUp() external {
        VM.etch(HASH, type(IdealHash).runtimeCode);
    }

    function check_M1_honestProofIsAccepted(bytes32[MAX_SIZE] memory entries, uint256 size, uint256 index)
        external
        view
        proof
    {
        VM.assume(size <= MAX_SIZE);
        VM.assume(index < size);
        (size, index) = (_concrete(size), _concrete(index));
        bytes memory leaf = _call(SUBJECT, abi.encodeCall(TreeSubject.leafHash, (entries[index])));
        bytes32[] memory path = _path(entries, 0, size, index, 0);
        assert(_includes(_root(entries, 0, size), size, index, bytes32(leaf), path));
    }

    /// @dev `leaf` is any word, an inner node included. One path tries every length, to build each tree once.
    function check_M2_nothingElseIsAccepted(
        bytes32[MAX_SIZE] memory entries,
        uint256 size,
        uint256 index,
        bytes32 leaf,
        bytes32[MAX_DEPTH + 1] memory siblings
    ) external view proof {
        VM.assume(size <= MAX_SIZE);
        VM.assume(index < size);
        (size, index) = (_concrete(size), _concrete(index));
        bytes32 root = _root(entries, 0, size);
        bytes32[] memory honest = _path(entries, 0, size, index, 0);
        for (uint256 length; length <= siblings.length; ++length) {
            if (length != honest.length) {
                assert(!_includes(root, size, index, leaf, _first(siblings, length)));
            }
        }

        // One assertion makes one query.
        bytes32 difference = leaf ^ _root(entries, index, 1);
        for (uint256 i; i < honest.length; ++i) {
            difference |= siblings[i] ^ honest[i];
        }
        VM.assume(_includes(root, size, index, leaf, _first(siblings, honest.length)));
        assert(difference == 0);
    }

    function check_M3_indexOutsideIsRefused(
        bytes32 root,
        uint256 size,
        uint256 index,
        bytes32 leaf,
        bytes32[] memory path
    ) external view proof {
        VM.assume(index >= size);
        assert(!_includes(root, size, index, leaf, path));
    }

    function _includes(bytes32 root, uint256 size, uint256 index, bytes32 leaf, bytes32[] memory path)
        private
        view
        returns (bool)
    {
        bytes memory call = abi.encodeCall(TreeSubject.includes, (root, size, index, leaf, path));
        return abi.decode(_call(SUBJECT, call), (bool));
    }

    /// @dev RFC 9162's MTH, of the `size` entries from `first`.
    function _root(bytes32[MAX_SIZE] memory entries, uint256 first, uint256 size)
        private
        pure
        returns (bytes32)
    {
        if (size == 1) return keccak256(abi.encodePacked(uint8(0), entries[first]));
        uint256 left = _split(size);
        return keccak256(
            abi.encodePacked(uint8(1), _root(entries, first, left), _root(entries, first + left, size - left))
        );
    }

    /// @dev RFC 9162's PATH, with room at its end for the `above` levels over this subtree.
    function _path(
        bytes32[MAX_SIZE] memory entries,
        uint256 first,
        uint256 size,
        uint256 index,
        uint256 above
    ) private pure returns (bytes32[] memory path) {
        if (size == 1) return new bytes32[](above);
        uint256 left = _split(size);
        if (index < left) {
            path = _path(entries, first, left, index, above + 1);
            path[path.length - 1 - above] = _root(entries, first + left, size - left);
        } else {
            path = _path(entries, first + left, size - left, index - left, above + 1);
            path[path.length - 1 - above] = _root(entries, first, left);
        }
    }

    function _first(bytes32[MAX_DEPTH + 1] memory words, uint256 length)
        private
        pure
        returns (bytes32[] memory path)
    {
        path = new bytes32[](length);
        for (uint256 i; i < length; ++i) {
            path[i] = words[i];
        }
    }

    /// @dev The largest power of two below `size`.
    function _split(uint256 size) private pure returns (uint256 left) {
        for (left = 1; 2 * left < size; left *= 2) {}
    }

    /// @dev Gives each value a path of its own, since Halmos cannot index memory with a symbol.
    function _concrete(uint256 value) private pure returns (uint256 known) {
        while (known < value) ++known;
    }
}
