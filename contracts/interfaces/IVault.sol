// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @title The market's vault
/// @notice Holds everyone's stablecoin. Bookings and bonds lock it, payments move it between balances, and
/// only its owner takes it out.
/// @dev Money is in 6-decimal base units. The token must not rebase or charge for transfers. It may freeze
/// addresses, pause, or return nothing. Tokens that are sent here other than by a deposit are lost.
interface IVault {
    /// @param free What can be withdrawn, booked with or bonded.
    /// @param locked What is in the account's bookings and bonds.
    struct Balance {
        uint128 free;
        uint128 locked;
    }

    /// @notice `account` put `amount` in.
    event Deposited(address indexed account, uint256 amount);
    /// @notice `account` took `amount` out.
    event Withdrawn(address indexed account, address to, uint256 amount);

    /// @notice The amount is zero.
    error ZeroAmount();
    /// @notice Money for the zero address, or for this contract, would be lost.
    error InvalidPayee(address payee);
    /// @notice The token moved another amount than it was asked to.
    error WrongAmountReceived(uint256 expected, uint256 received);
    /// @notice The account's free balance is too small.
    error BalanceTooLow(address account, uint256 freeUsdc, uint256 neededUsdc);

    /// @notice Takes `amount` from the caller, who must have approved it.
    function deposit(uint128 amount) external;

    /// @notice Like `deposit`, with the caller's ERC-2612 permit for `amount` in place of an approval.
    /// @dev A permit that fails is ignored, since anyone can spend it first. The transfer decides.
    function depositWithPermit(uint128 amount, uint256 deadline, uint8 v, bytes32 r, bytes32 s) external;

    /// @notice Sends `amount` of the caller's free balance to `to`.
    function withdraw(uint128 amount, address to) external;

    /// @notice What `account` has here.
    function getBalance(address account) external view returns (Balance memory);

    /// @notice The stablecoin.
    function token() external view returns (address);
}
