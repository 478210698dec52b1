// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

/// @dev The few of Halmos's cheatcodes that the proofs use.
interface Vm {
    function assume(bool condition) external pure;
    function envOr(string calldata name, bool otherwise) external view returns (bool);
    function etch(address target, bytes calldata code) external;
    function store(address target, bytes32 slot, bytes32 value) external;
    function warp(uint256 time) external;
}

Vm constant VM = Vm(address(uint160(uint256(keccak256("hevm cheat code")))));

abstract contract Proof {
    /// @dev The runner's second pass must fail here, which shows that some input meets the assumptions.
    modifier proof() {
        _;
        assert(!VM.envOr("SLEDGER_PROBE", false));
    }

    /// @dev Halmos drops a path that reverts without a panic. This makes any revert a counterexample.
    function _call(address target, bytes memory data) internal view returns (bytes memory) {
        (bool ok, bytes memory result) = target.staticcall(data);
        assert(ok);
        return result;
    }
}
