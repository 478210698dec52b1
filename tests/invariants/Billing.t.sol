// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IInvoices} from "../../contracts/interfaces/IInvoices.sol";
import {BillingInvoices} from "./BillingInvoices.sol";
import {VM} from "./Vm.sol";

/// @dev The numbers are those of SECURITY.md. What holds of a state is checked here. What holds of a
/// call is checked where the call is made.
contract BillingInvariants is BillingInvoices {
    /// @dev A rehearsal always reverts, so that it is undone and not counted.
    error Rehearsed(bytes32 outcome);

    function setUp() external {
        _deployAll();
        _weigh(this.collect.selector, 8);
        _weigh(this.wait.selector, 7);
        _weigh(this.pay.selector, 5);
        _weigh(this.amend.selector, 3);
        _weigh(this.release.selector, 3);
        _weigh(this.issue.selector, 3);
        _weigh(this.sweep.selector, 2);
        _weigh(this.sell.selector, 3);
        _weigh(this.closePeriod.selector, 3);
        bytes4[9] memory rest = [
            this.cancel.selector,
            this.useCredit.selector,
            this.steal.selector,
            this.repay.selector,
            this.withdraw.selector,
            this.restatePower.selector,
            this.payPower.selector,
            this.move.selector,
            this.compareInstalments.selector
        ];
        for (uint256 i; i < rest.length; ++i) {
            _weigh(rest[i], 1);
        }
    }

    /// forge-config: default.invariant.runs = 30
    /// forge-config: default.invariant.depth = 200
    /// forge-config: default.invariant.dictionary-weight = 0
    /// forge-config: default.invariant.include-storage = false
    /// forge-config: default.invariant.include-push-bytes = false
    /// forge-config: long.invariant.runs = 1200
    function invariant_B1_to_B4_everyUnitIsWhereItBelongs() public view {
        uint256 owed = _checkInvoices() + _checkPayees();
        require(dollar.balanceOf(address(settlement)) == owed, "B1: the balance is not what is owed");
    }

    function afterInvariant() external {
        _rehearse(abi.encodeCall(this.windDown, ()));
        _addUpRun();
        bytes32[24] memory cases = [
            bytes32("collections"),
            "collections when part paid",
            "collections refused",
            "tax collections",
            "sweeps that paid invoices",
            "credit notes",
            "debit notes",
            "notes to zero",
            "notes cancelled",
            "paid invoices cancelled",
            "power cancelled",
            "debts",
            "debts taken from receipts",
            "releases",
            "refunds",
            "withdrawals",
            "receipts after a sale",
            "receipts of former owners",
            "receipts after a move",
            "moves in debt",
            "power paid by others",
            "power above the ceiling",
            "false leaves refused",
            "instalments compared"
        ];
        for (uint256 i; i < cases.length; ++i) {
            _requireReached(cases[i], 6000);
        }
        _requireReached("tax debts", 100_000);
        _requireReached("debts repaid by others", 100_000);
        _requireReached("power paid after a move", 100_000);
    }

    /// @dev B3. Pays the same sums into a period's invoices twice over, and compares what everyone is left with.
    function compareInstalments(uint256 seed) external step(seed) withInvoice {
        uint256 period = _pick().period;
        if (periods[period].heldUntil == NEVER) return;
        (uint256[] memory chosen, uint256[] memory sums) =
            (new uint256[](issued.length), new uint256[](issued.length));
        (uint256 count, uint256 total) = (0, 0);
        for (uint256 i; i < issued.length; ++i) {
            if (issued[i].period != period || issued[i].cancelled || issued[i].isRestated) continue;
            (chosen[count], sums[count]) = (i, _roll(_due(issued[i]) * 5 / 4 + 1));
            total += sums[count++];
        }
        if (total == 0) return;
        assembly ("memory-safe") {
            mstore(chosen, count)
        }
        require(
            _rehearse(abi.encodeCall(this.payOff, (chosen, sums, 0)))
                == _rehearse(abi.encodeCall(this.payOff, (chosen, sums, 5))),
            "B3: instalments changed what a party has"
        );
        _note("instalments compared");
    }

    function payOff(uint256[] memory chosen, uint256[] memory sums, uint256 instalments) external {
        VM.warp(block.timestamp + HOLD);
        for (uint256 n; n < instalments; ++n) {
            uint256 i = _roll(chosen.length);
            uint256 amount = _min(sums[i], _oneIn(2) ? _roll(sums[i] + 1) : _amount());
            sums[i] -= amount;
            _pay(issued[chosen[i]], amount);
            _collectAll(issued[chosen[i]]);
        }
        uint256 first = _roll(chosen.length);
        for (uint256 n; n < chosen.length; ++n) {
            uint256 i = (first + n) % chosen.length;
            _pay(issued[chosen[i]], sums[i]);
            _collectAll(issued[chosen[i]]);
        }

        bytes memory outcome = abi.encode(debts);
        for (uint256 payee; payee < PAYEES; ++payee) {
            outcome = abi.encode(outcome, settlement.creditOf(_payee(payee)));
        }
        for (uint256 tenant; tenant < TENANTS; ++tenant) {
            outcome = abi.encode(outcome, _credit(tenant));
        }
        revert Rehearsed(keccak256(outcome));
    }

    /// @dev B2 and B4. Once all is paid and collected, the way there no longer matters: only the invoices do.
    function windDown() external {
        for (uint256 i; i < periods.length; ++i) {
            if (periods[i].heldUntil == NEVER) _commitPower(periods[i]);
        }
        VM.warp(block.timestamp + HOLD);
        for (uint256 i; i < issued.length; ++i) {
            _pay(issued[i], _due(issued[i]));
            _collectAll(issued[i]);
        }
        for (uint256 debtor; debtor < debts.length; ++debtor) {
            _repay(debtor, type(uint64).max);
        }
        uint256[TENANTS] memory billed;
        uint256[MACHINES + 2] memory parts;
        for (uint256 i; i < issued.length; ++i) {
            Invoice storage invoice = issued[i];
            if (invoice.cancelled) continue;
            if (invoice.isRestated) _collectAll(invoice);
            _release(invoice);
            billed[invoice.tenant] += invoice.bill.total;
            parts[_debtor(invoice, MACHINES)] += invoice.bill.tax;
            for (uint256 machine; machine < MACHINES; ++machine) {
                parts[machine] += invoice.bill.parts.amounts[machine];
            }
        }

        for (uint256 debtor; debtor < parts.length; ++debtor) {
            require(kept[debtor] == int256(parts[debtor]), "B2: a machine did not end with its parts");
        }
        for (uint256 tenant; tenant < TENANTS; ++tenant) {
            _refund(tenant);
            uint256 spent = paidIn[tenant] - dollar.balanceOf(_refundAddress(tenant));
            require(spent == billed[tenant], "B4: a tenant did not get back what it overpaid");
        }
        for (uint256 payee; payee < PAYEES; ++payee) {
            _withdraw(_payee(payee));
        }
        invariant_B1_to_B4_everyUnitIsWhereItBelongs();
        require(dollar.balanceOf(address(settlement)) == 0, "B4: money was left behind");
        revert Rehearsed(0);
    }

    function _rehearse(bytes memory data) private returns (bytes32) {
        uint256 time = block.timestamp;
        (, bytes memory reason) = address(this).call(data);
        if (bytes4(reason) != Rehearsed.selector) {
            assembly ("memory-safe") {
                revert(add(reason, 32), mload(reason))
            }
        }
        VM.warp(time);
        return keccak256(reason);
    }

    /// @dev Gives what the invoices hold and what the tenants can have refunded.
    function _checkInvoices() private view returns (uint256 owed) {
        uint256[TENANTS] memory spent;
        uint256 lent;
        for (uint256 i; i < issued.length; ++i) {
            IInvoices.Invoice memory shown = _onChain(issued[i]);
            require(shown.drawn <= shown.paid, "B2: an invoice paid out more than it received");
            uint256 held;
            for (uint256 machine; machine <= MACHINES; ++machine) {
                held += issued[i].held[machine];
            }
            require(held <= shown.drawn, "B2: machines hold more than an invoice paid out");
            lent += shown.drawn - held;
            spent[issued[i].tenant] += shown.paid;
            owed += shown.paid - shown.drawn;
        }
        uint256 allDebts;
        for (uint256 debtor; debtor < debts.length; ++debtor) {
            allDebts += debts[debtor];
        }
        require(lent == allDebts, "B1: the debts are not what the invoices lack");
        for (uint256 tenant; tenant < TENANTS; ++tenant) {
            uint256 credit = _credit(tenant);
            require(
                paidIn[tenant] == spent[tenant] + credit + dollar.balanceOf(_refundAddress(tenant)),
                "B1: a tenant's money is not in its invoices, its credit or its refunds"
            );
            owed += credit;
        }
    }

    /// @dev Gives what the payees can withdraw.
    function _checkPayees() private view returns (uint256 owed) {
        int256 allErrors;
        for (uint256 payee; payee < PAYEES; ++payee) {
            uint256 credit = settlement.creditOf(_payee(payee));
            int256 off = int256((credit + dollar.balanceOf(_payee(payee))) * WHOLE) - int256(earned[payee]);
            int256 most = payee < OWNERS ? int256(rounding * WHOLE) : int256(0);
            require(-most <= off && off <= most, "B1: a payee has the wrong sum");
            allErrors += off;
            owed += credit;
        }
        require(allErrors == 0, "B1: rounding made or lost money");
    }
}
