// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IInvoices} from "../../contracts/interfaces/IInvoices.sol";
import {BillingMachines} from "./BillingMachines.sol";
import {VM} from "./Vm.sol";

/// @dev Invoices, notes, payments, collections and withdrawals.
abstract contract BillingInvoices is BillingMachines {
    uint32[2] private _numbers;

    /// @dev Skips the step until there is an invoice.
    modifier withInvoice() {
        if (issued.length != 0) _;
    }

    function issue(uint256 seed) external step(seed) {
        uint256 period = periods.length - 1 - _roll(_min(periods.length, 3));
        uint256 tenant = periods[period].site + 2 * _roll(2);
        Invoice storage invoice = issued.push();
        (invoice.tenant, invoice.number, invoice.period) = (tenant, ++_numbers[tenant % 2], period);
        invoice.cancellableUntil = block.timestamp + HOLD;
        uint256 credit = _credit(tenant);
        invoices.issue(_siteId(tenant), invoice.number, _ref(tenant), periods[period].start, _draft(invoice));
        invoice.withoutNotes = invoice.bill;
        require(_paid(invoice) == _min(credit, invoice.bill.total), "B1: an invoice took the wrong credit");
    }

    function amend(uint256 seed) external step(seed) withInvoice {
        Invoice storage invoice = _oneIn(2) ? _pickPaid() : _pick();
        if (invoice.cancelled) return;
        if (_isFree(invoice)) invoice.withoutNotes = invoice.bill;
        uint256 before = invoice.bill.total;
        invoices.amend(_siteId(invoice.tenant), invoice.number, ++invoice.notes, _draft(invoice));
        invoice.isRestated = invoice.isCollected;
        _note(invoice.bill.total < before ? bytes32("credit notes") : bytes32("debit notes"));
        if (invoice.bill.total == 0) _note("notes to zero");
    }

    function cancel(uint256 seed) external step(seed) withInvoice {
        Invoice storage invoice = _oneIn(3) ? issued[issued.length - 1] : _pick();
        (bytes32 site, uint32 number) = (_siteId(invoice.tenant), invoice.number);
        if (invoice.notes != 0 && !_oneIn(4)) {
            bool isHeld = !invoice.cancelled && !_isFree(invoice);
            if (!_call(address(invoices), abi.encodeCall(invoices.cancelNotes, (site, number)), isHeld)) {
                return;
            }
            invoice.bill = invoice.withoutNotes;
            return _note("notes cancelled");
        }
        bool isDue = !invoice.cancelled && block.timestamp < invoice.cancellableUntil;
        uint256 paid = _paid(invoice);
        if (!_call(address(invoices), abi.encodeCall(invoices.cancel, (site, number)), isDue)) return;
        invoice.cancelled = true;
        require(_paid(invoice) == 0, "B1: a cancelled invoice kept money");
        if (paid != 0) _note("paid invoices cancelled");
    }

    function pay(uint256 seed) external step(seed) withInvoice {
        Invoice storage invoice = _pick();
        _pay(invoice, _oneIn(2) ? _due(invoice) : _amount());
    }

    function sweep(uint256 seed) external step(seed) withInvoice {
        Invoice storage invoice = _pick();
        uint256 tenant = invoice.tenant;
        uint256 amount = _oneIn(2) ? _due(invoice) : _amount();
        (uint256 due, uint256 credit) = (_allDue(tenant), _credit(tenant));
        (, address deposit) = invoices.getAccount(_siteId(tenant), _ref(tenant));
        dollar.mint(deposit, amount);
        invoices.sweep(_siteId(tenant), _ref(tenant));
        paidIn[tenant] += amount;
        uint256 placed = _min(amount, due);
        require(
            _allDue(tenant) == due - placed && _credit(tenant) == credit + amount - placed,
            "B1: a sweep went astray"
        );
        if (placed != 0) _note("sweeps that paid invoices");
    }

    function useCredit(uint256 seed) external step(seed) withInvoice {
        Invoice storage invoice = _pick();
        if (_oneIn(2)) _refund(invoice.tenant);
        else if (!invoice.cancelled) invoices.applyCredit(_siteId(invoice.tenant), invoice.number);
    }

    function collect(uint256 seed) external step(seed) withInvoice {
        Invoice storage invoice = _oneIn(6) ? _pick() : _pickPaid();
        if (_oneIn(2)) _collectAll(invoice);
        else _collect(invoice, _roll(MACHINES + 1));
    }

    /// @dev A machine that is not in the invoice tries another invoice's leaf, or another machine's.
    function steal(uint256 seed) external step(seed) withInvoice {
        (Invoice storage invoice, Invoice storage other) = (_pickPaid(), _pick());
        (uint256 machine, Period storage period) = (_roll(MACHINES), periods[invoice.period]);
        for (uint256 i; i < MACHINES && invoice.bill.parts.ids[machine] != 0; ++i) {
            machine = (machine + 1) % MACHINES;
        }
        if (invoice.bill.parts.ids[machine] != 0 || period.power.ids[machine] == 0) return;
        bytes memory data = abi.encodeCall(
            invoices.collect,
            (
                _siteId(invoice.tenant),
                invoice.number,
                period.power.ids[machine],
                _leaf(other.bill.parts, _roll(MACHINES)),
                _leaf(period.power, machine)
            )
        );
        (bool done,) = address(invoices).call(data);
        require(!done, "B2: a machine collected from an invoice that it is not in");
        if (_isFree(invoice)) _note("false leaves refused");
    }

    function release(uint256 seed) external step(seed) withInvoice {
        _release(_oneIn(6) ? _pick() : _pickPaid());
    }

    function repay(uint256 seed) external step(seed) {
        _repay(_roll(MACHINES + 2), _amount());
    }

    function withdraw(uint256 seed) external step(seed) {
        _withdraw(_payee(_roll(PAYEES)));
    }

    function _pay(Invoice storage invoice, uint256 amount) internal {
        if (amount == 0) return;
        (uint256 due, uint256 paid) = (_due(invoice), _paid(invoice));
        invoices.pay(_siteId(invoice.tenant), invoice.number, uint64(amount));
        paidIn[invoice.tenant] += amount;
        require(_paid(invoice) == paid + _min(amount, due), "B1: a payment missed its invoice");
    }

    function _collectAll(Invoice storage invoice) internal {
        uint256 first = _roll(MACHINES + 1);
        for (uint256 i; i <= MACHINES; ++i) {
            _collect(invoice, (first + i) % (MACHINES + 1));
        }
    }

    /// @dev The number after the last machine's stands for the tax.
    function _collect(Invoice storage invoice, uint256 machine) internal {
        bytes32 site = _siteId(invoice.tenant);
        bool isDue = _isFree(invoice);
        bytes memory data = abi.encodeCall(invoices.collectTax, (site, invoice.number));
        if (machine < MACHINES) {
            (Tree memory parts, Period storage period) = (invoice.bill.parts, periods[invoice.period]);
            if (parts.ids[machine] == 0) return;
            isDue = isDue && block.timestamp >= period.heldUntil;
            data = abi.encodeCall(
                invoices.collect,
                (
                    site,
                    invoice.number,
                    parts.ids[machine],
                    _leaf(parts, machine),
                    _leaf(period.power, machine)
                )
            );
        } else if (invoice.bill.tax == 0 && invoice.held[machine] == 0) {
            return;
        }
        (bool done, bytes memory answer) = address(invoices).call(data);
        require(
            done == isDue,
            done ? "B2: money left an invoice in its hold" : "B4: a part could not be collected"
        );
        if (!done) return _note("collections refused");

        uint256 received = abi.decode(answer, (uint256));
        _bookCollection(invoice, machine, received);
        if (machine < MACHINES) _bookSplit(invoice.period, machine, received);
        else earned[TAX + invoice.tenant % 2] += received * WHOLE;
        if (received != 0) _note(machine < MACHINES ? bytes32("collections") : bytes32("tax collections"));
    }

    function _release(Invoice storage invoice) internal {
        uint256 paid = _paid(invoice);
        bytes memory data = abi.encodeCall(invoices.release, (_siteId(invoice.tenant), invoice.number));
        _call(address(invoices), data, _isFree(invoice));
        require(_paid(invoice) >= _min(paid, invoice.bill.total), "B2: a release took what machines are owed");
        if (_paid(invoice) == paid) return;
        uint256 claims = invoice.bill.tax - _min(invoice.bill.tax, invoice.held[MACHINES]);
        for (uint256 machine; machine < MACHINES; ++machine) {
            uint256 part = invoice.bill.parts.amounts[machine];
            claims += part - _min(part, invoice.held[machine]);
        }
        require(
            _paid(invoice) >= _onChain(invoice).drawn + claims, "B2: one machine funded another's credit note"
        );
        _note("releases");
    }

    function _repay(uint256 debtor, uint256 most) internal {
        uint256 amount = _min(most, debts[debtor]);
        if (amount == 0) return;
        invoices.repay(_debtorId(debtor), most);
        debts[debtor] -= amount;
        kept[debtor] -= int256(amount);
        _note("debts repaid by others");
    }

    function _refund(uint256 tenant) internal {
        bytes memory data = abi.encodeCall(invoices.refund, (_siteId(tenant), _ref(tenant)));
        bool isDue = _credit(tenant) != 0;
        VM.prank(_refundAddress(tenant));
        if (_call(address(invoices), data, isDue)) _note("refunds");
    }

    function _withdraw(address payee) internal {
        bool isDue = settlement.creditOf(payee) != 0;
        bytes memory data = abi.encodeCall(settlement.push, (payee));
        if (_oneIn(2)) {
            data = abi.encodeCall(settlement.withdraw, (payee));
            VM.prank(payee);
        }
        if (_call(address(settlement), data, isDue)) _note("withdrawals");
    }

    /// @dev Usually one of the latest few, so that much happens to each.
    function _pick() internal returns (Invoice storage) {
        return issued[issued.length - 1 - _roll(_oneIn(3) ? issued.length : _min(issued.length, 5))];
    }

    /// @dev One that has been paid something and is past its hold, if a few tries find one.
    function _pickPaid() private returns (Invoice storage invoice) {
        invoice = _pick();
        for (uint256 tries; tries < 6 && !(_isFree(invoice) && _paid(invoice) != 0); ++tries) {
            invoice = issued[_roll(issued.length)];
        }
    }

    /// @dev Changes the invoice's bill at random. It keeps every machine, as an honest issuer does.
    function _draft(Invoice storage invoice) private returns (IInvoices.Bill memory drafted) {
        Bill storage bill = invoice.bill;
        bool isVoid = bill.total != 0 && _oneIn(6);
        if (isVoid || _oneIn(2)) bill.tax = isVoid || _oneIn(4) ? 0 : _amount() / 5;
        drafted.total = drafted.tax = bill.tax;
        for (uint256 machine; machine < MACHINES; ++machine) {
            bytes32 id = periods[invoice.period].power.ids[machine];
            if (id != 0 && !_oneIn(3)) {
                (bill.parts.ids[machine], bill.parts.amounts[machine]) = (id, _amount());
            }
            if (isVoid) bill.parts.amounts[machine] = 0;
            drafted.total += bill.parts.amounts[machine];
        }
        (drafted.root, drafted.count,) = _build(bill.parts, 0);
        (bill.total, bill.heldUntil) = (drafted.total, block.timestamp + HOLD);
    }

    function _allDue(uint256 tenant) private view returns (uint256 sum) {
        for (uint256 i; i < issued.length; ++i) {
            if (issued[i].tenant == tenant) sum += _due(issued[i]);
        }
    }
}
