// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {VM} from "./Vm.sol";

/// @dev A test's actions, their random choices, and counts of the cases that they reach. Only the environment outlives a run, so it
/// keeps the sums.
abstract contract Dice {
    struct Target {
        address addr;
        bytes4[] selectors;
    }

    mapping(bytes32 state => uint256) internal reached;
    bytes4[] private _actions;
    uint256 private _dice;
    uint256 private _calls;
    bool private _isFresh;

    event log_named_uint(string key, uint256 val);

    /// @dev The fuzzer repeats its favourite numbers, so the clock is mixed in.
    modifier step(uint256 seed) {
        _begin(seed);
        _;
    }

    function targetContracts() external view returns (address[] memory targets) {
        targets = new address[](1);
        targets[0] = address(this);
    }

    function targetSelectors() external view returns (Target[] memory targets) {
        targets = new Target[](1);
        targets[0] = Target(address(this), _actions);
    }

    function _weigh(bytes4 action, uint256 weight) internal {
        for (uint256 i; i < weight; ++i) {
            _actions.push(action);
        }
    }

    /// @dev A number below `sides`.
    function _roll(uint256 sides) internal returns (uint256) {
        _dice = uint256(keccak256(abi.encode(_dice)));
        return _dice % sides;
    }

    function _oneIn(uint256 sides) internal returns (bool) {
        return _roll(sides) == 0;
    }

    function _note(bytes32 state) internal {
        ++reached[state];
    }

    function _addUpRun() internal {
        // Forge plays the last run again for its logs, and it must not count twice.
        _isFresh = _swap("last run", _roll(type(uint256).max));
        _calls = _sum("calls");
    }

    /// @dev Call `_addUpRun` first.
    function _requireReached(bytes32 state, uint256 dueBy) internal {
        require(_sum(state) != 0 || _calls < dueBy, string.concat("never reached: ", _text(state)));
    }

    function _min(uint256 a, uint256 b) internal pure returns (uint256) {
        return a < b ? a : b;
    }

    function _max(uint256 a, uint256 b) internal pure returns (uint256) {
        return a > b ? a : b;
    }

    function _begin(uint256 seed) private {
        _dice = uint256(keccak256(abi.encode(seed, block.timestamp)));
        _note("calls");
    }

    function _sum(bytes32 state) private returns (uint256 total) {
        total = VM.envOr(_variable(state), 0) + (_isFresh ? reached[state] : 0);
        _swap(state, total);
        emit log_named_uint(_text(state), total);
    }

    function _swap(bytes32 name, uint256 value) private returns (bool changed) {
        changed = VM.envOr(_variable(name), 0) != value;
        VM.setEnv(_variable(name), VM.toString(value));
    }

    function _variable(bytes32 name) private view returns (string memory) {
        return string.concat("SLEDGER_REACHED ", VM.toString(uint256(address(this).codehash)), _text(name));
    }

    function _text(bytes32 word) private pure returns (string memory) {
        bytes memory text = abi.encode(word);
        uint256 length;
        while (word << 8 * length != 0) ++length;
        assembly ("memory-safe") {
            mstore(text, length)
        }
        return string(text);
    }
}
