// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @title Sledger's settlement, for sites that invoice their tenants
/// @notice Holds each site's terms, all the money, and what each payee can withdraw. A site with one owner can
/// be paid here by the day. Other sites are paid through `IInvoices`, and split by `IPayouts`.
/// @dev A day is named by the Unix time of its start. Money is in the stablecoin's 6-decimal base units.
/// The token must not rebase or charge for transfers. It may freeze addresses or pause. Tokens that are sent
/// straight to this contract are lost. Nobody can change the terms of a day that can be paid for.
interface ISettlement {
    /// @param owner Gets what is left after power and the fee, from each machine that has no listed owners.
    /// @param tariffUsdcPerKwh The price of energy. At most $100.
    /// @param maxWhPerMachineHour An hour's energy counts up to this for each of its machines. It bounds what
    /// false totals can move to the power payee. At most 100,000.
    /// @param feeBps The fee, in hundredths of a percent of what is left after power.
    /// @param powerPayee Is paid for power.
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

    /// @notice A day's hours always follow the Ledger.
    /// @param closed Whether its receipts are being credited.
    /// @param hoursCounted Bit n is set if hour n of the day is counted: posted, and not void.
    /// @param grossUsdc The sum of those hours' posted gross. Supplements and corrections are not in it.
    /// @param energyWh The sum of their posted energy, each held to the cap.
    /// @param powerLine The energy times the tariff, rounded down.
    /// @param received What was paid for the day. Invoices' payments are not in it.
    /// @param gap The gross less what was received. It is negative if more came in.
    /// @param credited How the receipts were split. Its power can be that of other days too.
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
    /// @notice The day's power is owed by these figures, in place of any earlier ones.
    event DayCounted(
        bytes32 indexed site,
        uint40 indexed day,
        uint24 hoursCounted,
        uint256 grossUsdc,
        uint256 energyWh,
        uint256 powerLine
    );
    /// @notice The day was closed or paid, and its payees were credited with this much more.
    event Credited(bytes32 indexed site, uint40 indexed day, uint256 power, uint256 fee, uint256 owner);
    /// @notice `payee`'s credit was sent to `to`.
    event Withdrawn(address indexed payee, address to, uint256 amount);

    /// @notice The stablecoin does not have 6 decimals.
    error WrongDecimals(uint8 decimals);
    /// @notice The caller is not the Registry's owner.
    error NotGovernance(address caller);
    /// @notice The contract is neither this Settlement's Payouts nor its Invoices.
    error NotSettlementPart(address caller);
    /// @notice The time is not a multiple of 86,400.
    error NotWholeDay(uint40 time);
    /// @notice Money for the zero address, or for one of these contracts, would be lost.
    error InvalidPayee(address payee);
    /// @notice The tariff, the cap or the fee is above its limit.
    error TermsAboveLimit();
    /// @notice The site has no terms for that day, or had not started.
    error NoTerms(bytes32 site, uint40 day);
    /// @notice The day has not begun, so its terms could still change.
    error DayNotBegun(uint40 day);
    /// @notice The day is paid through invoices.
    error DayInvoiced(bytes32 site, uint40 day);
    /// @notice The day's last hour is not posted. It can be closed without, from `timeout` on.
    error DayNotPosted(uint40 day, uint40 timeout);
    /// @notice There is nothing to pay, or nothing to withdraw.
    error ZeroAmount();
    /// @notice The token moved another amount than it was asked to.
    error WrongAmountReceived(uint256 expected, uint256 received);

    /// @notice Sets a site's terms from a day on, and so makes it an invoiced site for good. Governance only.
    /// @param site A site of the Registry.
    /// @param fromDay A site's first terms can start on any of its days. Once those have begun, new terms start
    /// 30 days from now at the earliest. An earlier day, zero included, is moved up.
    /// @param terms They replace any that have not begun.
    function setTerms(bytes32 site, uint40 fromDay, Terms calldata terms) external;

    /// @notice Pays for days that have begun, with one transfer from the caller. There are no refunds.
    /// @dev A closed day's payment is credited at once, and an open day's when it closes. A day can take more
    /// than its gross, which is how its supplements are paid.
    function pay(bytes32 site, Payment[] calldata payments) external;

    /// @notice Credits a day's receipts. Anyone may, once its last hour is posted or 14 days after its end.
    /// @dev Receipts first pay for the unpaid power of that day and all before it, back to the last change of a
    /// payee or the fee. What is above the day's gross also pays for that of the later posted days under the same
    /// terms. A day that is closed is left as it is, so that a rival cannot make a batch of calls fail.
    function closeDay(bytes32 site, uint40 day) external;

    /// @notice Counts the power of the posted days up to this one, as crediting does by itself. Anyone may.
    /// @dev A day costs about 300,000 gas the first time, so a long backlog must be counted in steps.
    function recountDay(bytes32 site, uint40 day) external;

    /// @notice Sends all of the caller's credit to `to`.
    function withdraw(address to) external;

    /// @notice Sends all of a payee's credit to that payee. Anyone may.
    function push(address payee) external;

    /// @notice Takes tokens that `payer` has approved. Only the Payouts and the Invoices may.
    function take(address payer, uint256 amount) external;

    /// @notice Adds to a payee's credit. Only the Payouts and the Invoices may.
    function credit(address payee, uint256 amount) external;

    /// @notice Checks a payee as `requirePayable` does, and pays now for the storage of its first credit. Only
    /// the Payouts and the Invoices may.
    function welcome(address payee) external;

    /// @notice Sends tokens out. Only the Payouts and the Invoices may.
    function send(address to, uint256 amount) external;

    /// @notice Reverts if money for that address would be lost.
    function requirePayable(address payee) external view;

    /// @notice What `payee` can withdraw.
    function creditOf(address payee) external view returns (uint256);

    /// @notice `count` days in a row, from `firstDay`. Each must have terms.
    function getDays(bytes32 site, uint40 firstDay, uint256 count) external view returns (Day[] memory);

    /// @notice The terms of a day. Those of a day that has not begun can still change.
    function getTerms(bytes32 site, uint40 day) external view returns (Terms memory);

    /// @notice The site's first day with terms, or zero if it is not invoiced.
    function firstDayOf(bytes32 site) external view returns (uint40);

    /// @notice Where a site stands. Each is zero until it first happens.
    /// @return termsSetAt When its first terms were set.
    /// @return paidUntil The end of the latest day that has been paid for by the day, even if only for its power.
    /// @return countedUntil The end of the latest day whose power has been counted.
    function progressOf(bytes32 site)
        external
        view
        returns (uint40 termsSetAt, uint40 paidUntil, uint40 countedUntil);

    /// @notice The two contracts that move this one's money.
    function parts() external view returns (address payouts, address invoices);

    /// @notice The Ledger whose hours are counted.
    function ledger() external view returns (address);

    /// @notice The stablecoin.
    function token() external view returns (address);
}
