// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Address} from "@openzeppelin/contracts/utils/Address.sol";

import {TestDollar} from "./TestDollar.sol";

/// @title A worthless stablecoin that makes a call in the middle of a transfer, as one with hooks does
contract CallingDollar is TestDollar(6) {
    address private _target;
    bytes private _data;

    /// @notice The next transfer makes this call before it moves anything, and fails if the call does.
    function callNext(address target, bytes calldata data) external {
        (_target, _data) = (target, data);
    }

    function _update(address from, address to, uint256 value) internal override {
        address target = _target;
        delete _target;
        if (target != address(0)) Address.functionCall(target, _data);
        super._update(from, to, value);
    }
}
