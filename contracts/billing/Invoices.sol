// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {Ownable} from "@openzeppelin/contracts/access/Ownable.sol";
import {Clones} from "@openzeppelin/contracts/proxy/Clones.sol";
import {IERC20} from "@openzeppelin/contracts/token/ERC20/IERC20.sol";
import {SafeERC20} from "@openzeppelin/contracts/token/ERC20/utils/SafeERC20.sol";
import {Multicall} from "@openzeppelin/contracts/utils/Multicall.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {SafeCast} from "@openzeppelin/contracts/utils/math/SafeCast.sol";

import {IInvoices} from "../interfaces/IInvoices.sol";
import {IPayouts} from "../interfaces/IPayouts.sol";
import {ISettlement} from "../interfaces/ISettlement.sol";
import {Billing, HOLD, Leaf} from "../libraries/Billing.sol";
import {Deposit} from "./Deposit.sol";

/// @title Sledger's invoices
/// @notice See `IInvoices`. The Payouts creates it. It has no owner of its own and cannot be upgraded.
contract Invoices is IInvoices, Multicall {
    /// @dev The invoices that a tenant may still owe, from `head` on, in the order in which they fell due.
    struct Queue {
        uint256 head;
        uint32[] numbers;
    }

    struct Debt {
        bytes32 site;
        uint32 number;
        uint64 amount;
    }

    // So that a sweep always fits a transaction. What is not placed stays the tenant's credit.
    uint256 private constant MOST_PLACED = 64;
    // Stands for the tax among an invoice's machines.
    bytes32 private constant TAX = 0;

    ISettlement private immutable SETTLEMENT;
    IPayouts private immutable PAYOUTS;
    Ownable private immutable REGISTRY;
    address private immutable DEPOSIT;

    /// @inheritdoc IInvoices
    mapping(bytes32 site => uint32) public invoiceCount;
    mapping(bytes32 site => mapping(bytes32 tenantRef => Account)) private _accounts;
    mapping(bytes32 site => mapping(bytes32 tenantRef => Queue)) private _queues;
    mapping(bytes32 site => mapping(uint256 number => Invoice)) private _invoices;
    mapping(bytes32 site => mapping(uint256 number => mapping(uint256 note => Version))) private _versions;
    mapping(bytes32 site => mapping(uint256 number => mapping(bytes32 machineId => Draw))) private _draws;
    mapping(bytes32 debtor => Debt[]) private _debts;

    constructor(ISettlement settlement, Ownable registry) {
        SETTLEMENT = settlement;
        PAYOUTS = IPayouts(msg.sender);
        REGISTRY = registry;
        DEPOSIT = address(new Deposit());
    }

    /// @inheritdoc IInvoices
    function openAccount(bytes32 site, bytes32 tenantRef, address refundTo) external {
        PAYOUTS.requireIssuer(site, msg.sender);
        SETTLEMENT.requirePayable(refundTo);
        if (_accounts[site][tenantRef].refundTo != address(0)) revert AccountExists(tenantRef);
        _accounts[site][tenantRef].refundTo = refundTo;
        emit AccountOpened(
            site, tenantRef, refundTo, Clones.cloneDeterministic(DEPOSIT, _salt(site, tenantRef))
        );
    }

    /// @inheritdoc IInvoices
    function redirectRefunds(bytes32 site, bytes32 tenantRef, address refundTo) external {
        Account storage account = _account(site, tenantRef);
        if (msg.sender != account.refundTo && msg.sender != REGISTRY.owner()) {
            revert NotGovernance(msg.sender);
        }
        SETTLEMENT.requirePayable(refundTo);
        (account.refundTo, account.redirectedAt) = (refundTo, uint40(block.timestamp));
        emit RefundsRedirected(site, tenantRef, refundTo);
    }

    /// @inheritdoc IInvoices
    function issue(bytes32 site, uint32 number, bytes32 tenantRef, uint40 start, Bill calldata bill)
        external
    {
        PAYOUTS.requireIssuer(site, msg.sender);
        _account(site, tenantRef);
        if (number != ++invoiceCount[site]) revert NumberOutOfOrder(invoiceCount[site], number);
        if (PAYOUTS.getPeriod(site, start).end == 0) revert PeriodNotClosed(site, start);
        (_invoices[site][number].start, _invoices[site][number].tenantRef) = (start, tenantRef);
        // Drops the invoices that were paid by number, which would otherwise fill the queue.
        _place(site, tenantRef, 0);
        _addVersion(site, number, bill);
        _apply(site, number, type(uint256).max);
    }

    /// @inheritdoc IInvoices
    function amend(bytes32 site, uint32 number, uint16 note, Bill calldata bill) external {
        PAYOUTS.requireIssuer(site, msg.sender);
        Invoice storage invoice = _live(site, number);
        if (note != invoice.versions) revert NumberOutOfOrder(invoice.versions, note);
        if (block.timestamp >= _heldUntil(site, number, invoice.current)) {
            invoice.lastUnheld = invoice.current;
        }
        _addVersion(site, number, bill);
    }

    /// @inheritdoc IInvoices
    function cancel(bytes32 site, uint32 number) external {
        Invoice storage invoice = _live(site, number);
        _requireCancellable(site, number, 0);
        invoice.cancelled = true;
        emit InvoiceCancelled(site, invoice.tenantRef, number);
        _release(site, number, invoice.paid);
    }

    /// @inheritdoc IInvoices
    function cancelNotes(bytes32 site, uint32 number) external {
        Invoice storage invoice = _live(site, number);
        _requireCancellable(site, number, invoice.current);
        _makeCurrent(site, number, invoice.lastUnheld);
    }

    /// @inheritdoc IInvoices
    function pay(bytes32 site, uint32 number, uint64 amount) external {
        if (_invoices[site][number].versions == 0) revert NoInvoice(site, number);
        _receive(site, _invoices[site][number].tenantRef, msg.sender, amount);
        _apply(site, number, amount);
    }

    /// @inheritdoc IInvoices
    function sweep(bytes32 site, bytes32 tenantRef) external {
        _account(site, tenantRef);
        Deposit deposit = _deposit(site, tenantRef);
        uint256 amount = deposit.approveAll(IERC20(SETTLEMENT.token()), address(SETTLEMENT));
        // A rival who sweeps first must not make a batch of calls fail.
        if (amount == 0) return;
        _receive(site, tenantRef, address(deposit), amount);
        _place(site, tenantRef, amount);
    }

    /// @inheritdoc IInvoices
    function giveBack(bytes32 site, bytes32 tenantRef, address token) external {
        address refundTo = _account(site, tenantRef).refundTo;
        if (token == SETTLEMENT.token()) revert TokenIsStablecoin();
        Deposit deposit = _deposit(site, tenantRef);
        uint256 amount = deposit.approveAll(IERC20(token), address(this));
        SafeERC20.safeTransferFrom(IERC20(token), address(deposit), refundTo, amount);
    }

    /// @inheritdoc IInvoices
    function applyCredit(bytes32 site, uint32 number) external {
        _requireTenantOrIssuer(site, _live(site, number).tenantRef);
        _apply(site, number, type(uint256).max);
    }

    /// @inheritdoc IInvoices
    function refund(bytes32 site, bytes32 tenantRef) external {
        Account storage account = _requireTenantOrIssuer(site, tenantRef);
        uint96 amount = account.credit;
        if (amount == 0) revert ZeroAmount();
        (account.credit, account.refunded) = (0, account.refunded + amount);
        emit Refunded(site, tenantRef, account.refundTo, amount);
        // solhint-disable-next-line check-send-result
        SETTLEMENT.send(account.refundTo, amount);
    }

    /// @inheritdoc IInvoices
    function collect(bytes32 site, uint32 number, bytes32 machineId, Leaf calldata part, Leaf calldata power)
        external
        returns (uint256 received, uint256 powerPart)
    {
        Version storage version = _unheld(site, number);
        if (machineId == TAX || !Billing.proves(part, machineId, version.root, version.count)) {
            revert WrongLeaf(machineId);
        }
        received = _draw(site, number, machineId, PAYOUTS.originOf(machineId), part.amount);
        powerPart = PAYOUTS.split(site, _invoices[site][number].start, machineId, received, power);
    }

    /// @inheritdoc IInvoices
    function collectTax(bytes32 site, uint32 number) external returns (uint256 received) {
        address payee = _invoices[site][number].taxPayee;
        received = _draw(site, number, TAX, bytes32(uint256(uint160(payee))), _unheld(site, number).tax);
        SETTLEMENT.credit(payee, received);
        emit TaxCollected(site, number, payee, received);
    }

    /// @inheritdoc IInvoices
    function release(bytes32 site, uint32 number) external {
        Version storage version = _unheld(site, number);
        Invoice storage invoice = _invoices[site][number];
        // A machine that has not collected must not fund another machine's credit note.
        uint256 reserved = Math.saturatingSub(version.total, version.covered);
        uint256 spare = Math.saturatingSub(invoice.paid - invoice.drawn, reserved);
        uint64 amount = uint64(Math.min(spare, Math.saturatingSub(invoice.paid, version.total)));
        _release(site, number, amount);
        _place(site, invoice.tenantRef, amount);
    }

    /// @inheritdoc IInvoices
    function repay(bytes32 debtor, uint256 amount) external {
        SETTLEMENT.take(msg.sender, amount - _repay(PAYOUTS.originOf(debtor), amount, msg.sender));
    }

    /// @inheritdoc IInvoices
    function debtOf(bytes32 debtor) external view returns (uint256 sum) {
        Debt[] storage debts = _debts[PAYOUTS.originOf(debtor)];
        for (uint256 i; i < debts.length; ++i) {
            sum += debts[i].amount;
        }
    }

    /// @inheritdoc IInvoices
    function getInvoice(bytes32 site, uint32 number)
        external
        view
        returns (Invoice memory invoice, Version[] memory versions)
    {
        invoice = _invoices[site][number];
        versions = new Version[](invoice.versions);
        for (uint256 note; note < versions.length; ++note) {
            versions[note] = _versions[site][number][note];
        }
    }

    /// @inheritdoc IInvoices
    function getDraws(bytes32 site, uint32 number, bytes32[] calldata machineIds)
        external
        view
        returns (Draw[] memory draws)
    {
        draws = new Draw[](machineIds.length);
        for (uint256 i; i < machineIds.length; ++i) {
            draws[i] = _draws[site][number][machineIds[i]];
        }
    }

    /// @inheritdoc IInvoices
    function getAccount(bytes32 site, bytes32 tenantRef) external view returns (Account memory, address) {
        return (_accounts[site][tenantRef], address(_deposit(site, tenantRef)));
    }

    function _addVersion(bytes32 site, uint32 number, Bill calldata bill) private {
        Invoice storage invoice = _invoices[site][number];
        if (bill.tax != 0) {
            if (invoice.taxPayee == address(0)) (, invoice.taxPayee,) = PAYOUTS.getSite(site);
            if (invoice.taxPayee == address(0) || bill.tax > bill.total) revert InvalidTax(site);
        }
        uint16 note = invoice.versions++;
        _versions[site][number][note] = Version({
            total: bill.total,
            tax: bill.tax,
            covered: 0,
            issuedAt: uint40(block.timestamp),
            count: bill.count,
            root: bill.root,
            cid: bill.cid,
            follows: invoice.current
        });
        _makeCurrent(site, number, note);
    }

    function _makeCurrent(bytes32 site, uint32 number, uint16 note) private {
        Invoice storage invoice = _invoices[site][number];
        invoice.current = note;
        if (_due(site, number) != 0) _queues[site][invoice.tenantRef].numbers.push(number);
        Version storage version = _versions[site][number][note];
        emit Billed(site, invoice.tenantRef, number, note, version.total, version.tax);
    }

    function _receive(bytes32 site, bytes32 tenantRef, address payer, uint256 amount) private {
        SETTLEMENT.take(payer, amount);
        Account storage account = _accounts[site][tenantRef];
        account.credit += SafeCast.toUint96(amount);
        account.received += uint104(amount);
        emit Received(site, tenantRef, payer, amount);
    }

    /// @dev Pays the tenant's open invoices this much of its credit.
    function _place(bytes32 site, bytes32 tenantRef, uint256 amount) private {
        Queue storage queue = _queues[site][tenantRef];
        uint256 end = Math.min(queue.numbers.length, queue.head + MOST_PLACED);
        for (uint256 i = queue.head; i < end && amount != 0; ++i) {
            if (_due(site, queue.numbers[i]) == amount) amount -= _apply(site, queue.numbers[i], amount);
        }
        for (; queue.head < end; ++queue.head) {
            amount -= _apply(site, queue.numbers[queue.head], amount);
            if (_due(site, queue.numbers[queue.head]) != 0) break;
        }
    }

    /// @dev Pays the invoice up to `most` of its tenant's credit.
    function _apply(bytes32 site, uint32 number, uint256 most) private returns (uint256 amount) {
        Invoice storage invoice = _invoices[site][number];
        Account storage account = _accounts[site][invoice.tenantRef];
        amount = Math.min(Math.min(most, account.credit), _due(site, number));
        if (amount == 0) return 0;
        account.credit -= uint96(amount);
        invoice.paid += uint64(amount);
        emit Applied(site, invoice.tenantRef, number, amount);
    }

    function _release(bytes32 site, uint32 number, uint64 amount) private {
        if (amount == 0) return;
        Invoice storage invoice = _invoices[site][number];
        invoice.paid -= amount;
        _accounts[site][invoice.tenantRef].credit += amount;
        emit Released(site, invoice.tenantRef, number, amount);
    }

    /// @dev Brings what the machine holds of the invoice up to its part of what was paid, or down to its whole
    /// part. Gives what it gains, after its debts.
    function _draw(bytes32 site, uint32 number, bytes32 machineId, bytes32 debtor, uint64 part)
        private
        returns (uint256)
    {
        Invoice storage invoice = _invoices[site][number];
        Version storage version = _versions[site][number][invoice.current];
        Draw memory draw = _draws[site][number][machineId];
        if (draw.versionAfter == invoice.current + 1) {
            // With two leaves for one machine, a stranger could switch between them and run up its debt.
            if (draw.part != part) revert WrongLeaf(machineId);
            version.covered -= draw.amount;
        }

        uint64 gain;
        if (draw.amount > part) {
            _debts[debtor].push(Debt(site, number, draw.amount - part));
            draw.amount = part;
        } else {
            uint256 earned =
                invoice.paid >= version.total ? part : uint256(invoice.paid) * part / version.total;
            uint256 owed = Math.saturatingSub(earned, draw.amount);
            uint256 funds = invoice.paid - invoice.drawn;
            // A debit note can undo a credit note. The debt is then set off, which needs no money.
            if (funds < owed) funds += _nextDebtTo(site, number, debtor);
            gain = uint64(Math.min(owed, funds));
            invoice.drawn += gain;
        }
        _draws[site][number][machineId] = Draw(draw.amount + gain, part, invoice.current + 1);
        version.covered += draw.amount + gain;
        return _repay(debtor, gain, address(0));
    }

    /// @dev Puts money back in the invoices that the debtor owes, and gives what is left of it.
    function _repay(bytes32 debtor, uint256 amount, address payer) private returns (uint256) {
        Debt[] storage debts = _debts[debtor];
        while (amount != 0 && debts.length != 0) {
            Debt storage debt = debts[debts.length - 1];
            uint64 repaid = uint64(Math.min(amount, debt.amount));
            _invoices[debt.site][debt.number].drawn -= repaid;
            emit Repaid(debt.site, debt.number, payer, repaid);
            (amount, debt.amount) = (amount - repaid, debt.amount - repaid);
            if (debt.amount == 0) debts.pop();
        }
        return amount;
    }

    function _requireTenantOrIssuer(bytes32 site, bytes32 tenantRef)
        private
        returns (Account storage account)
    {
        account = _account(site, tenantRef);
        if (msg.sender != account.refundTo) PAYOUTS.requireIssuer(site, msg.sender);
    }

    function _requireCancellable(bytes32 site, uint32 number, uint16 note) private view {
        if (msg.sender != REGISTRY.owner()) revert NotGovernance(msg.sender);
        uint40 heldUntil = _heldUntil(site, number, note);
        if (block.timestamp >= heldUntil) revert HoldOver(heldUntil);
    }

    /// @dev The debt that `_repay` takes first, if it is to this invoice.
    function _nextDebtTo(bytes32 site, uint32 number, bytes32 debtor) private view returns (uint256) {
        Debt[] storage debts = _debts[debtor];
        if (debts.length == 0) return 0;
        Debt storage debt = debts[debts.length - 1];
        return debt.site == site && debt.number == number ? debt.amount : 0;
    }

    function _due(bytes32 site, uint32 number) private view returns (uint256) {
        Invoice storage invoice = _invoices[site][number];
        if (invoice.cancelled) return 0;
        return Math.saturatingSub(_versions[site][number][invoice.current].total, invoice.paid);
    }

    /// @dev The invoice's current version, once it can no longer be cancelled.
    function _unheld(bytes32 site, uint32 number) private view returns (Version storage) {
        uint16 current = _live(site, number).current;
        uint40 heldUntil = _heldUntil(site, number, current);
        if (block.timestamp < heldUntil) revert InvoiceHeld(number, heldUntil);
        return _versions[site][number][current];
    }

    function _heldUntil(bytes32 site, uint32 number, uint16 note) private view returns (uint40) {
        return uint40(_versions[site][number][note].issuedAt + HOLD);
    }

    function _live(bytes32 site, uint32 number) private view returns (Invoice storage invoice) {
        invoice = _invoices[site][number];
        if (invoice.versions == 0 || invoice.cancelled) revert NoInvoice(site, number);
    }

    function _account(bytes32 site, bytes32 tenantRef) private view returns (Account storage account) {
        account = _accounts[site][tenantRef];
        if (account.refundTo == address(0)) revert NoAccount(tenantRef);
    }

    function _deposit(bytes32 site, bytes32 tenantRef) private view returns (Deposit) {
        return Deposit(Clones.predictDeterministicAddress(DEPOSIT, _salt(site, tenantRef)));
    }

    function _salt(bytes32 site, bytes32 tenantRef) private pure returns (bytes32) {
        return keccak256(abi.encode(site, tenantRef));
    }
}
