// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Leaf} from "../libraries/Billing.sol";

/// @title Who gets what a machine earns: its power, the fee, and its owners
/// @notice Names each site's issuer, keeps its periods and what each machine's power has cost, and lists each
/// machine's owners. The Settlement holds the money, and `IInvoices` says what each machine has received.
/// @dev A period is some whole UTC days, and is named by its start. Its terms and its owners are those of its start.
interface IPayouts {
    /// @param parts In millionths of the machine. At least 10,000, so a machine has at most 100 owners.
    struct Share {
        address owner;
        uint32 parts;
    }

    /// @param root Of a tree that gives each machine the cost of all its power up to `end`.
    /// @param cid The digest in the CID of the folder that lists those costs.
    /// @param count The machines in that tree. Zero if governance has cancelled it.
    /// @param ceiling No machine's cost counts for more: the tariff times the cap, for each hour up to `end`.
    struct Period {
        bytes32 root;
        bytes32 cid;
        uint40 end;
        uint40 committedAt;
        uint24 count;
        uint64 ceiling;
    }

    /// @param received What has been collected for the machine in the period.
    /// @param power How much of that paid for power. The rest went to the fee and the owners.
    /// @param powerPaid What has been paid for its power in all periods.
    /// @param powerCharged What its power has cost, by the newest period that has been proved for it.
    /// @param formerId The id that it was moved from, or zero.
    /// @param owners Those of the period. If there are none, the owner in the site's terms gets its money.
    struct Standing {
        uint128 received;
        uint128 power;
        uint64 powerPaid;
        uint64 powerCharged;
        bytes32 formerId;
        Share[] owners;
    }

    /// @notice `issuer` closes the site's periods and issues its invoices.
    event IssuerSet(bytes32 indexed site, address issuer);
    /// @notice `payee` gets the tax of invoices from that time on.
    event TaxPayeeSet(bytes32 indexed site, address payee, uint40 from);
    /// @notice The period's power was committed, in place of any earlier commitment.
    event PeriodClosed(bytes32 indexed site, uint40 indexed start, uint40 end, bytes32 cid);
    /// @notice Governance cancelled the period's power.
    event PowerCancelled(bytes32 indexed site, uint40 indexed start);
    /// @notice These own the machine in each period that starts at `from` or later.
    event OwnersSet(bytes32 indexed site, bytes32 indexed machineId, uint40 from, Share[] owners);
    /// @notice The machine has the owners and the debts of `formerId`.
    event MachineMoved(bytes32 indexed site, bytes32 indexed machineId, bytes32 formerId);
    /// @notice Of what the machine received, this much paid for its power at this site and the fee.
    event Collected(
        bytes32 indexed site, bytes32 indexed machineId, uint40 start, uint256 power, uint256 fee
    );
    /// @notice Of what the machine received, this much went to one owner.
    event OwnerCredited(bytes32 indexed site, bytes32 machineId, address owner, uint256 amount);
    /// @notice `payer` paid for some of the machine's unpaid power. It is zero if the machine has moved to `site`
    /// and its receipts there paid.
    event PowerPaid(
        bytes32 indexed site, bytes32 indexed machineId, address payer, address payee, uint256 amount
    );

    /// @notice The caller is not the Registry's owner.
    error NotGovernance(address caller);
    /// @notice The caller is not the site's issuer.
    error NotIssuer(bytes32 site, address caller);
    /// @notice The caller is not the Invoices.
    error NotInvoices(address caller);
    /// @notice The issuer is or was a custodian key of the site.
    error IssuerIsCustodian(bytes32 site, address issuer);
    /// @notice The site's next period starts at `start`, and is 1 to 31 whole days that have ended.
    error InvalidPeriod(bytes32 site, uint40 start);
    /// @notice The period's power is not committed, or is held until that time.
    error PowerNotCommitted(bytes32 site, uint40 start, uint40 heldUntil);
    /// @notice The seven days in which it could be cancelled have passed.
    error HoldOver(uint40 heldUntil);
    /// @notice The proof does not give the machine that amount.
    error WrongLeaf(bytes32 machineId);
    /// @notice The machine is another site's.
    error NotOfSite(bytes32 site, bytes32 machineId);
    /// @notice The shares do not make one machine, one is under 1%, or an owner is named twice.
    error InvalidShares(bytes32 machineId);
    /// @notice The machine has owners, who alone can transfer it.
    error AlreadyOwned(bytes32 machineId);
    /// @notice The machine has been moved, and has another id now.
    error AlreadyMoved(bytes32 machineId);
    /// @notice The former machine has no last hour, or the other is not a new one.
    error InvalidMove(bytes32 formerId, bytes32 machineId);
    /// @notice The caller holds only `parts` millionths of the machine.
    error ShareTooSmall(bytes32 machineId, address caller, uint256 parts);

    /// @notice Names a site's issuer. Governance only.
    /// @dev Every day after the last that has been paid by the day is then paid by invoice. Name the issuer before
    /// setting the first terms, and no day can have been paid.
    function setIssuer(bytes32 site, address issuer) external;

    /// @notice Names who gets a site's tax: the first payee at once, and another in 30 days. Governance only.
    function setTaxPayee(bytes32 site, address payee) external;

    /// @notice Lists the owners of machines that have none. Governance only.
    /// @dev They own each period that is not closed if the machine is new, and otherwise each that starts 30 days
    /// from now. A machine is new before its first hour, even before it is enrolled, and until a day after its
    /// site's first terms are set. The site cannot be paid by the day from when they own it.
    function setOwners(bytes32 site, bytes32[] calldata machineIds, Share[] calldata owners) external;

    /// @notice Gives a new machine of `site` the owners and the debts of one that is retiring. Governance only.
    function move(bytes32 formerId, bytes32 site, bytes32 machineId) external;

    /// @notice Gives `to` that many millionths of the machine out of the caller's share, in each period that starts after now.
    function transferShare(bytes32 machineId, address to, uint32 sold) external;

    /// @notice Closes the site's next period, or replaces the power of one that is closed. The issuer only.
    /// @dev Nothing is collected for the period in the next seven days.
    function closePeriod(bytes32 site, uint40 start, uint40 end, bytes32 root, uint24 count, bytes32 cid)
        external;

    /// @notice Cancels a period's power within seven days, so that it must be committed again. Governance only.
    function cancelPower(bytes32 site, uint40 start) external;

    /// @notice Proves what a machine's power has cost, so that it can be paid or follow a move. Anyone may.
    /// @dev A period that starts over 31 days after the machine's last hour changes nothing.
    function chargePower(bytes32 site, uint40 start, bytes32 machineId, Leaf calldata power) external;

    /// @notice Pays up to `amount` of what has been proved and is unpaid. Approve the Settlement first.
    function payPower(bytes32 machineId, uint256 amount) external;

    /// @notice Splits what a machine has received in a period. Only the Invoices may.
    /// @return powerPart How much of it paid for power.
    function split(bytes32 site, uint40 start, bytes32 machineId, uint256 amount, Leaf calldata power)
        external
        returns (uint256 powerPart);

    /// @notice Reverts unless `caller` is the site's issuer, and has never been one of its custodian keys.
    function requireIssuer(bytes32 site, address caller) external;

    /// @notice The site's issuer, who gets its tax now, and where its next period starts. Each may be zero.
    function getSite(bytes32 site) external view returns (address issuer, address taxPayee, uint40 nextStart);

    /// @notice Every site that has had an issuer.
    function getSites() external view returns (bytes32[] memory);

    /// @notice The period that starts then. Its `end` is zero if there is none.
    function getPeriod(bytes32 site, uint40 start) external view returns (Period memory);

    /// @notice Where each machine stands in the period that starts, or would start, at that time.
    function getStandings(bytes32[] calldata machineIds, uint40 start)
        external
        view
        returns (Standing[] memory);

    /// @notice The first day that cannot be paid by the day, or the largest `uint40` if all can.
    function invoicedFrom(bytes32 site) external view returns (uint40);

    /// @notice The id that the machine had before any move.
    function originOf(bytes32 machineId) external view returns (bytes32);

    /// @notice The contracts that this one works with. It created the Invoices.
    function parts() external view returns (address registry, address settlement, address invoices);
}
