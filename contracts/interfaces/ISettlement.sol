// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @title Sledger's daily settlement, for sites that invoice their tenants
/// @notice Shows, for each site and UTC day, the rent in the posted hours beside the stablecoin that came in.
/// It splits what came in between whoever supplies the power, whoever takes a fee, and the owner.
/// @dev A day is named by the Unix time of its start. Money is in the stablecoin's 6-decimal base units.
/// The token must not rebase or charge for transfers. It may freeze addresses or pause. Tokens that are sent
/// here other than by `pay` are lost. Nobody can change the terms of a day that can be paid for.
interface ISettlement {
    /// @param owner Gets what is left after the power line and the fee.
    /// @param tariffUsdcPerKwh The price of energy. At most $100.
    /// @param maxWhPerMachineHour An hour's energy counts up to this for each of its machines. It bounds what
    /// false totals can move to the power line. At most 100,000.
    /// @param feeBps The fee, in hundredths of a percent of what is left after the power line.
    /// @param powerPayee Gets the power line.
    /// @param feePayee Gets the fee.
    struct Terms {
        address owner;
        uint32 tariffUsdcPerKwh;
        uint32 maxWhPerMachineHour;
        uint16 feeBps;
        address powerPayee;
        address feePayee;
    }

    struct Payment {
        uint40 day;
        uint96 amount;
    }

    struct Split {
        uint256 power;
        uint256 fee;
        uint256 owner;
    }

    /// @notice An open day follows the Ledger. A closed one keeps the hours that it was closed with.
    /// @param closed Whether its receipts are being credited.
    /// @param hoursCounted Bit n is set if hour n of the day is counted: posted, and not void.
    /// @param grossUsdc The sum of those hours' posted gross. Supplements are not in it.
    /// @param energyWh The sum of their posted energy, each held to the cap.
    /// @param powerLine The energy times the tariff, rounded down. A recount leaves it no lower than the power
    /// that has been credited.
    /// @param received What was paid for the day.
    /// @param gap The gross less what was received. It is negative if more came in.
    /// @param credited How the receipts were split. All zero until the day is closed.
    struct Day {
        bool closed;
        uint24 hoursCounted;
        uint256 grossUsdc;
        uint256 energyWh;
        uint256 powerLine;
        uint256 received;
        int256 gap;
        Split credited;
    }

    /// @notice `terms` hold from `fromDay`, in place of any that had not begun.
    event TermsSet(bytes32 indexed site, uint40 indexed fromDay, Terms terms);
    /// @notice `payer` paid `amount` for the day.
    event Paid(bytes32 indexed site, uint40 indexed day, address indexed payer, uint256 amount);
    /// @notice The day was closed with these figures, or recounted to them.
    event DayCounted(
        bytes32 indexed site,
        uint40 indexed day,
        uint24 hoursCounted,
        uint256 grossUsdc,
        uint256 energyWh,
        uint256 powerLine
    );
    /// @notice The day's payees were credited with this much more.
    event Credited(bytes32 indexed site, uint40 indexed day, uint256 power, uint256 fee, uint256 owner);
    /// @notice `payee` took its credit.
    event Withdrawn(address indexed payee, address to, uint256 amount);

    /// @notice The stablecoin does not have 6 decimals.
    error WrongDecimals(uint8 decimals);
    /// @notice The caller is not the Registry's owner.
    error NotGovernance(address caller);
    /// @notice The time is not a multiple of 86,400.
    error NotWholeDay(uint40 time);
    /// @notice Money for the zero address, or for this contract, would be lost.
    error InvalidPayee(address payee);
    /// @notice The tariff, the cap or the fee is above its limit.
    error TermsAboveLimit();
    /// @notice The site has no terms for that day, or had not started.
    error NoTerms(bytes32 site, uint40 day);
    /// @notice The day has not begun, so its terms could still change.
    error DayNotBegun(uint40 day);
    /// @notice The day's last hour is not posted. It can be closed without, from `timeout` on.
    error DayNotPosted(uint40 day, uint40 timeout);
    /// @notice The day is open, and so follows the Ledger by itself.
    error DayNotClosed(uint40 day);
    /// @notice None of the day's counted hours is void.
    error NothingVoid(uint40 day);
    /// @notice There is nothing to pay, or nothing to withdraw.
    error ZeroAmount();
    /// @notice The token moved another amount than it was asked to.
    error WrongAmountReceived(uint256 expected, uint256 received);

    /// @notice Sets a site's terms from a day on, and so makes it an invoiced site for good. Governance only.
    /// @param site A site of the Registry.
    /// @param fromDay Tomorrow at the earliest. An earlier day, zero included, is moved up.
    /// @param terms They replace any that have not begun.
    function setTerms(bytes32 site, uint40 fromDay, Terms calldata terms) external;

    /// @notice Pays for days that have begun, with one transfer from the caller. There are no refunds.
    /// @dev A closed day's payment is credited at once, and an open day's when it closes. A day can take more
    /// than its gross, which is how its supplements are paid.
    function pay(bytes32 site, Payment[] calldata payments) external;

    /// @notice Fixes a day's figures and credits its receipts. Anyone may, once its last hour is posted or 14
    /// days have passed since its end.
    /// @dev A day that is closed is left as it is, so that a rival cannot make a batch of calls fail.
    function closeDay(bytes32 site, uint40 day) external;

    /// @notice Takes out of a closed day the hours that were voided since. Anyone may.
    /// @dev It lowers the power line for later receipts. What was credited stays credited.
    function recountDay(bytes32 site, uint40 day) external;

    /// @notice Sends all of the caller's credit to `to`.
    function withdraw(address to) external;

    /// @notice What `payee` can withdraw.
    function creditOf(address payee) external view returns (uint256);

    /// @notice `count` days in a row, from `firstDay`. Each must have terms.
    function getDays(bytes32 site, uint40 firstDay, uint256 count) external view returns (Day[] memory);

    /// @notice The terms of a day. Those of a day that has not begun can still change.
    function getTerms(bytes32 site, uint40 day) external view returns (Terms memory);

    /// @notice The site's first day with terms, or zero if it is not invoiced.
    function firstDayOf(bytes32 site) external view returns (uint40);

    /// @notice The Ledger whose hours are counted.
    function ledger() external view returns (address);

    /// @notice The stablecoin.
    function token() external view returns (address);
}
