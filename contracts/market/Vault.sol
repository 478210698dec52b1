// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IERC20} from "@openzeppelin/contracts/token/ERC20/IERC20.sol";
import {IERC20Permit} from "@openzeppelin/contracts/token/ERC20/extensions/IERC20Permit.sol";
import {SafeERC20} from "@openzeppelin/contracts/token/ERC20/utils/SafeERC20.sol";
import {ReentrancyGuardTransient} from "@openzeppelin/contracts/utils/ReentrancyGuardTransient.sol";

import {IVault} from "../interfaces/IVault.sol";

/// @title The part of the Market that holds money
/// @notice See `IVault`. Nothing else calls the token, so nothing else can be blocked by it.
abstract contract Vault is IVault, ReentrancyGuardTransient {
    using SafeERC20 for IERC20;

    IERC20 private immutable TOKEN;

    mapping(address account => Balance) private _balances;

    constructor(address token_) {
        TOKEN = IERC20(token_);
    }

    /// @inheritdoc IVault
    function deposit(uint128 amount) external nonReentrant {
        _deposit(amount);
    }

    /// @inheritdoc IVault
    function depositWithPermit(uint128 amount, uint256 deadline, uint8 v, bytes32 r, bytes32 s)
        external
        nonReentrant
    {
        IERC20Permit permits = IERC20Permit(address(TOKEN));
        // solhint-disable-next-line no-empty-blocks
        try permits.permit(msg.sender, address(this), amount, deadline, v, r, s) {} catch {}
        _deposit(amount);
    }

    /// @inheritdoc IVault
    function withdraw(uint128 amount, address to) external nonReentrant {
        _requirePayable(to);
        _takeFree(msg.sender, amount);
        emit Withdrawn(msg.sender, to, amount);
        TOKEN.safeTransfer(to, amount);
    }

    /// @inheritdoc IVault
    function getBalance(address account) external view returns (Balance memory) {
        return _balances[account];
    }

    /// @inheritdoc IVault
    function token() external view returns (address) {
        return address(TOKEN);
    }

    function _lock(address account, uint128 amount) internal {
        _takeFree(account, amount);
        _balances[account].locked += amount;
    }

    function _unlock(address from, address to, uint128 amount) internal {
        if (amount == 0) return;
        _balances[from].locked -= amount;
        _balances[to].free += amount;
    }

    function _requirePayable(address payee) internal view {
        if (payee == address(0) || payee == address(this)) revert InvalidPayee(payee);
    }

    function _deposit(uint128 amount) private {
        if (amount == 0) revert ZeroAmount();
        uint256 held = TOKEN.balanceOf(address(this));
        TOKEN.safeTransferFrom(msg.sender, address(this), amount);
        uint256 received = TOKEN.balanceOf(address(this)) - held;
        if (received != amount) revert WrongAmountReceived(amount, received);
        _balances[msg.sender].free += amount;
        emit Deposited(msg.sender, amount);
    }

    function _takeFree(address account, uint128 amount) private {
        if (amount == 0) revert ZeroAmount();
        Balance storage balance = _balances[account];
        if (amount > balance.free) revert BalanceTooLow(account, balance.free, amount);
        balance.free -= amount;
    }
}
