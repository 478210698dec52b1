// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IERC20} from "@openzeppelin/contracts/token/ERC20/IERC20.sol";
import {SafeERC20} from "@openzeppelin/contracts/token/ERC20/utils/SafeERC20.sol";

/// @title A tenant's deposit address
/// @notice Each account has a clone of this, so that a plain token transfer shows whose payment it is.
contract Deposit {
    address private immutable INVOICES = msg.sender;

    /// @notice The caller is not the Invoices.
    error NotInvoices(address caller);

    /// @notice Lets `spender` take all that this holds of `token`, and gives that amount.
    function approveAll(IERC20 token, address spender) external returns (uint256 amount) {
        if (msg.sender != INVOICES) revert NotInvoices(msg.sender);
        amount = token.balanceOf(address(this));
        if (amount != 0) SafeERC20.forceApprove(token, spender, amount);
    }
}
