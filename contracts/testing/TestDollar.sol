// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ERC20} from "@openzeppelin/contracts/token/ERC20/ERC20.sol";
import {ERC20Permit} from "@openzeppelin/contracts/token/ERC20/extensions/ERC20Permit.sol";

/// @title A worthless stablecoin, for the tests and the demo
/// @notice Anyone can mint it, and make it misbehave as real ones can.
contract TestDollar is ERC20("Simulated dollar", "SIMUSD"), ERC20Permit("Simulated dollar") {
    uint8 private immutable DECIMALS;

    mapping(address account => bool) public frozen;
    uint256 public transferFee;
    bool public paused;

    error Frozen();
    error Paused();

    constructor(uint8 decimals_) {
        DECIMALS = decimals_;
    }

    function mint(address to, uint256 amount) external {
        _mint(to, amount);
    }

    function setFrozen(address account, bool isFrozen) external {
        frozen[account] = isFrozen;
    }

    function setPaused(bool isPaused) external {
        paused = isPaused;
    }

    function setTransferFee(uint256 fee) external {
        transferFee = fee;
    }

    function decimals() public view override returns (uint8) {
        return DECIMALS;
    }

    function _update(address from, address to, uint256 value) internal virtual override {
        if (paused) revert Paused();
        if (frozen[from] || frozen[to]) revert Frozen();
        super._update(from, to, value);
        if (transferFee != 0) super._update(to, address(0), transferFee);
    }
}
