// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IInvoices} from "../../contracts/interfaces/IInvoices.sol";
import {IPayouts} from "../../contracts/interfaces/IPayouts.sol";
import {IRegistry} from "../../contracts/interfaces/IRegistry.sol";
import {ISettlement} from "../../contracts/interfaces/ISettlement.sol";
import {Leaf} from "../../contracts/libraries/Billing.sol";
import {ITestDollar} from "./Deploy.sol";
import {Dice} from "./Dice.sol";

/// @dev What was billed, paid and sold, and what each party should have by that. It does not work out what a
/// collection gives. It bounds that by the invoice, and follows the money to the payees.
abstract contract BillingModel is Dice {
    uint256 internal constant MACHINES = 4;
    // Tenant t is at site t % 2.
    uint256 internal constant TENANTS = 4;
    // Payees go by number: those who can be listed as owners, and then each of four roles for both sites.
    uint256 internal constant OWNERS = 4;
    uint256 internal constant UNLISTED = 4;
    uint256 internal constant POWER = 6;
    uint256 internal constant FEE = 8;
    uint256 internal constant TAX = 10;
    uint256 internal constant PAYEES = 12;
    uint256 internal constant WHOLE = 1_000_000;
    uint256 internal constant HOLD = 7 days;
    uint256 internal constant NEVER = type(uint40).max;
    uint40 internal constant FIRST_DAY = 1_789_948_800;

    /// @dev An amount for each machine whose id is not zero.
    struct Tree {
        bytes32[MACHINES] ids;
        uint64[MACHINES] amounts;
    }

    struct Bill {
        Tree parts;
        uint64 tax;
        uint64 total;
        uint256 heldUntil;
    }

    struct Invoice {
        uint256 tenant;
        uint32 number;
        uint256 period;
        uint256 cancellableUntil;
        bool cancelled;
        bool isCollected;
        // Whether a note came after a collection.
        bool isRestated;
        uint16 notes;
        Bill bill;
        Bill withoutNotes;
        // By each machine, and then by the tax payee.
        uint256[MACHINES + 1] held;
    }

    struct Period {
        uint256 site;
        uint40 start;
        uint40 end;
        uint256 heldUntil;
        Tree power;
    }

    struct Ownership {
        uint256 from;
        uint32[OWNERS] shares;
    }

    /// @dev One of a machine's ids.
    struct Listing {
        uint256 site;
        uint256 firstHour;
        bytes32 former;
        uint256 powerPaid;
        uint256 powerProved;
        uint256 provedFor;
        Ownership[] ownerships;
        mapping(uint256 period => uint256) afterPower;
    }

    IRegistry internal registry;
    ITestDollar internal dollar;
    ISettlement internal settlement;
    IPayouts internal payouts;
    IInvoices internal invoices;

    Invoice[] internal issued;
    Period[] internal periods;
    mapping(bytes32 id => Listing) internal listings;
    bytes32[MACHINES] internal currentIds;
    uint256[TENANTS] internal paidIn;
    // Of each machine, and then of each site's tax payee. What it kept is less what it paid back itself.
    uint256[MACHINES + 2] internal debts;
    int256[MACHINES + 2] internal kept;
    // In millionths of a unit, so that an owner's share is exact.
    uint256[PAYEES] internal earned;
    // By how many units an owner's sum may have been rounded.
    uint256 internal rounding;

    /// @dev The machine, or the tax payee, collected from the invoice, and `received` was credited for it.
    function _bookCollection(Invoice storage invoice, uint256 machine, uint256 received) internal {
        uint256 debtor = _debtor(invoice, machine);
        uint256 part = machine == MACHINES ? invoice.bill.tax : invoice.bill.parts.amounts[machine];
        uint256 debt = invoices.debtOf(_debtorId(debtor));
        if (invoice.held[machine] > part) {
            require(
                debt == debts[debtor] + invoice.held[machine] - part, "B2: a credit note made the wrong debt"
            );
            require(received == 0, "B2: a machine got more than its part");
            invoice.held[machine] = part;
            _note(machine == MACHINES ? bytes32("tax debts") : bytes32("debts"));
        } else {
            require(debt <= debts[debtor] && (debt == 0 || received == 0), "B2: a debt was passed over");
            uint256 gain = received + debts[debtor] - debt;
            uint256 total = invoice.bill.total;
            uint256 due = total == 0 ? 0 : _min(_paid(invoice), total) * part / total;
            invoice.held[machine] += gain;
            require(gain == 0 || invoice.held[machine] <= due, "B2: a machine got more than its part");
            require(
                invoice.isRestated || invoice.held[machine] == due, "B3: a machine got less than its part"
            );
            if (gain != 0 && due < part) _note("collections when part paid");
            if (debt < debts[debtor]) _note("debts taken from receipts");
        }
        (debts[debtor], invoice.isCollected) = (debt, true);
        kept[debtor] += int256(received);
    }

    /// @dev Power, then the fee, then the owners.
    function _bookSplit(uint256 period, uint256 machine, uint256 amount) internal {
        Listing storage listing = listings[periods[period].power.ids[machine]];
        uint256 cost = _bookProof(period, machine);
        for (bytes32 id = listing.former; id != 0; id = listings[id].former) {
            uint256 carried = _bookPower(listings[id], listings[id].powerProved, amount);
            if (carried != 0) _note("power paid after a move");
            amount -= carried;
        }
        amount -= _bookPower(listing, cost, amount);
        if (amount == 0) return;

        uint256 before = listing.afterPower[period];
        listing.afterPower[period] += amount;
        uint256 fee =
            (before + amount) * _feeBps(listing.site) / 10_000 - before * _feeBps(listing.site) / 10_000;
        earned[FEE + listing.site] += fee * WHOLE;
        if (before == 0) rounding += OWNERS;
        _bookOwners(listing, periods[period].start, amount - fee);
    }

    function _bookProof(uint256 period, uint256 machine) internal returns (uint256 cost) {
        Period storage closed = periods[period];
        Listing storage listing = listings[closed.power.ids[machine]];
        // Four kilowatts at ten cents.
        cost = _min(closed.power.amounts[machine], uint256(closed.end - FIRST_DAY) / 1 hours * 400_000);
        if (cost < closed.power.amounts[machine]) _note("power above the ceiling");
        if (closed.start > uint256(registry.getMachine(closed.power.ids[machine]).lastHour) + 31 days) {
            return cost;
        }
        if (period >= listing.provedFor) (listing.powerProved, listing.provedFor) = (cost, period);
    }

    function _bookPower(Listing storage listing, uint256 cost, uint256 most) internal returns (uint256 paid) {
        paid = _min(most, cost - _min(cost, listing.powerPaid));
        listing.powerPaid += paid;
        earned[POWER + listing.site] += paid * WHOLE;
    }

    function _onChain(Invoice storage invoice) internal view returns (IInvoices.Invoice memory shown) {
        (shown,) = invoices.getInvoice(_siteId(invoice.tenant), invoice.number);
    }

    function _paid(Invoice storage invoice) internal view returns (uint256) {
        return _onChain(invoice).paid;
    }

    function _due(Invoice storage invoice) internal view returns (uint256) {
        return invoice.cancelled ? 0 : invoice.bill.total - _min(invoice.bill.total, _paid(invoice));
    }

    function _credit(uint256 tenant) internal view returns (uint256) {
        (IInvoices.Account memory account,) = invoices.getAccount(_siteId(tenant), _ref(tenant));
        return account.credit;
    }

    function _isFree(Invoice storage invoice) internal view returns (bool) {
        return !invoice.cancelled && block.timestamp >= invoice.bill.heldUntil;
    }

    function _debtor(Invoice storage invoice, uint256 machine) internal view returns (uint256) {
        return machine == MACHINES ? MACHINES + invoice.tenant % 2 : machine;
    }

    function _debtorId(uint256 debtor) internal view returns (bytes32) {
        return
            debtor < MACHINES
                ? currentIds[debtor]
                : bytes32(uint256(uint160(_payee(TAX + debtor - MACHINES))));
    }

    /// @dev The tree of RFC 9162, and the leaf of that machine if it has one.
    function _build(Tree memory tree, uint256 machine)
        internal
        pure
        returns (bytes32 root, uint24 count, Leaf memory leaf)
    {
        bytes32[MACHINES] memory level;
        for (uint256 i; i < MACHINES; ++i) {
            if (tree.ids[i] == 0) continue;
            if (i == machine) (leaf.amount, leaf.index) = (tree.amounts[i], count);
            level[count++] =
                sha256(abi.encodePacked(uint8(0), keccak256(abi.encode(tree.ids[i], tree.amounts[i]))));
        }
        for ((uint256 width, uint256 place) = (uint256(count), uint256(leaf.index)); width > 1; place /= 2) {
            if ((place ^ 1) < width) {
                bytes32[] memory longer = new bytes32[](leaf.proof.length + 1);
                if (leaf.proof.length != 0) longer[0] = leaf.proof[0];
                (longer[leaf.proof.length], leaf.proof) = (level[place ^ 1], longer);
            }
            for (uint256 i; i < width; i += 2) {
                level[i / 2] =
                    i + 1 == width ? level[i] : sha256(abi.encodePacked(uint8(1), level[i], level[i + 1]));
            }
            width = (width + 1) / 2;
        }
        root = level[0];
    }

    function _leaf(Tree memory tree, uint256 machine) internal pure returns (Leaf memory leaf) {
        (,, leaf) = _build(tree, machine);
    }

    /// @dev Of a site, or of a tenant's site.
    function _siteId(uint256 site) internal pure returns (bytes32) {
        return site % 2 == 0 ? bytes32("IAD-4") : bytes32("FRA-1");
    }

    /// @dev Both sites use the same two.
    function _ref(uint256 tenant) internal pure returns (bytes32) {
        return bytes32(tenant / 2 + 1);
    }

    function _feeBps(uint256 site) internal pure returns (uint16) {
        return site == 0 ? 1000 : 333;
    }

    function _payee(uint256 which) internal pure returns (address) {
        return address(uint160(0x100 + which));
    }

    function _refundAddress(uint256 tenant) internal pure returns (address) {
        return address(uint160(0x200 + tenant));
    }

    function _bookOwners(Listing storage listing, uint256 start, uint256 amount) private {
        uint256 count = listing.ownerships.length;
        while (count != 0 && listing.ownerships[count - 1].from > start) --count;
        if (count < listing.ownerships.length) _note("receipts of former owners");
        if (count > 1) _note("receipts after a sale");
        if (listing.former != 0) _note("receipts after a move");
        if (count == 0) earned[UNLISTED + listing.site] += amount * WHOLE;
        for (uint256 owner; owner < OWNERS && count != 0; ++owner) {
            earned[owner] += amount * listing.ownerships[count - 1].shares[owner];
        }
    }
}
