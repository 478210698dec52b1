// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ILedger} from "../../contracts/interfaces/ILedger.sol";
import {IPayouts} from "../../contracts/interfaces/IPayouts.sol";
import {IRegistry} from "../../contracts/interfaces/IRegistry.sol";
import {ISettlement} from "../../contracts/interfaces/ISettlement.sol";
import {ITestDollar, deploy, deploySettlement} from "./Deploy.sol";
import {Dice} from "./Dice.sol";
import {VM} from "./Vm.sol";

/// @dev Plays governance, a custodian whose totals are anything at all, a payer, and four payees. Its model
/// keeps no counts: it adds up every post again for each payment. Days go by number, from the site's first.
abstract contract SettlementHandler is Dice {
    struct Post {
        uint256 start;
        uint256 end;
        uint256 energyWh;
        uint256 grossUsdc;
        uint256 postedAt;
        bool voided;
        uint160 key;
    }

    struct Book {
        bool closed;
        uint256 received;
        uint256 power;
        uint256 fee;
    }

    bytes32 internal constant SITE = "IAD-4";
    uint40 internal constant FIRST_DAY = 1_789_948_800;

    IRegistry private registry;
    ILedger private ledger;
    ITestDollar internal dollar;
    ISettlement internal settlement;

    mapping(uint256 day => Book) internal books;
    mapping(address payee => uint256) internal earned;
    uint256 internal held;
    uint256 internal latestDay;
    uint256 internal invoicedFrom = type(uint256).max;

    Post[] private _posts;
    ISettlement.Terms[] private _terms;
    uint256[] private _termsFrom;
    // For each set of terms, the first day of those before it that pay alike.
    uint256[] private _owingFrom;
    mapping(uint256 owingFrom => uint256) private _powerPaid;
    // How many days have had receipts, or power paid.
    uint256 private _daysPaid;
    uint160 private _key = 0x1000;

    function setTerms(uint256 seed) external step(seed) {
        _setTerms(_today() + _roll(35));
    }

    function wait(uint256 seed) external step(seed) {
        VM.warp(block.timestamp + _roll(_oneIn(10) ? 32 days : 36 hours));
    }

    function post(uint256 seed) external step(seed) {
        uint64 start = ledger.nextHour(SITE);
        uint256 count = _min((block.timestamp - start) / 1 hours, _roll(_oneIn(3) ? 600 : 48));
        ILedger.Summary memory each = ILedger.Summary(0, 0, 1, 0, uint40(_anySize(40)), uint64(_anySize(64)));
        ILedger.Summary[] memory summaries = new ILedger.Summary[](count);
        for (uint256 i; i < count; ++i) {
            summaries[i] = each;
        }
        VM.prank(address(_key));
        ledger.postHours(SITE, start, summaries);
        _posts.push(
            Post(start, start + count * 1 hours, each.energyWh, each.grossUsdc, block.timestamp, false, _key)
        );
    }

    function revoke(uint256 seed) external step(seed) {
        uint256 since = block.timestamp - _roll(7 days);
        registry.revokeKey(address(_key), uint40(since));
        for (uint256 i; i < _posts.length; ++i) {
            if (_posts[i].key == _key && _posts[i].postedAt >= since) _posts[i].voided = true;
        }
        _takeNextKey();
    }

    function pay(uint256 seed) external step(seed) {
        uint256 day = _pickDay();
        ISettlement.Payment[] memory payments = new ISettlement.Payment[](1);
        uint96 amount = uint96(_anySize(44) + 1);
        payments[0] = ISettlement.Payment(_start(day), amount);
        dollar.mint(address(this), amount);
        try settlement.pay(SITE, payments) {
            require(day < invoicedFrom, "S5: an invoiced day was paid by the day");
        } catch {
            require(day >= invoicedFrom, "a day could not be paid");
            return _note("payments for an invoiced day");
        }
        books[day].received += amount;
        held += amount;
        _daysPaid = _max(_daysPaid, day + 1);
        if (books[day].closed) _split(day, amount);
    }

    function close(uint256 seed) external step(seed) {
        _close(_pickDay());
    }

    function recount(uint256 seed) external step(seed) {
        uint256 day = _pickDay();
        if (day < invoicedFrom) settlement.recountDay(SITE, _start(day));
    }

    function startInvoicing(uint256 seed) external step(seed) {
        if (_daysPaid == 0 || !_oneIn(8)) return;
        (address payouts,) = settlement.parts();
        IPayouts(payouts).setIssuer(SITE, address(3));
        invoicedFrom = (IPayouts(payouts).invoicedFrom(SITE) - FIRST_DAY) / 1 days;
        require(invoicedFrom >= _daysPaid, "S5: a day that was paid by the day can be invoiced");
    }

    function withdraw(uint256 seed) external step(seed) {
        _withdraw(_payee(_roll(4)));
    }

    function _deployAll() internal {
        VM.warp(FIRST_DAY + 14 hours);
        registry = IRegistry(deploy("Registry", abi.encode(this)));
        ledger = ILedger(deploy("Ledger", abi.encode(registry)));
        dollar = ITestDollar(deploy("TestDollar", abi.encode(6)));
        settlement = deploySettlement(ledger, dollar);
        registry.addSite(SITE, 0, address(1), address(0));
        _takeNextKey();
        IRegistry.Enrolment[] memory machines = new IRegistry.Enrolment[](1);
        machines[0] = IRegistry.Enrolment("sled", 8, 0, address(2), "", new string[](0));
        registry.enrolMachines(SITE, machines);
        dollar.approve(address(settlement), type(uint256).max);
        _terms.push(ISettlement.Terms(_payee(0), 100_000, 4000, 1500, _payee(1), _payee(2)));
        _termsFrom.push(0);
        _owingFrom.push(0);
        settlement.setTerms(SITE, 0, _terms[0]);
        VM.warp(FIRST_DAY + 15 hours);
    }

    function _close(uint256 day) internal {
        bool due = ledger.nextHour(SITE) >= _start(day + 1) || block.timestamp >= _start(day + 15);
        due = due && day < invoicedFrom;
        try settlement.closeDay(SITE, _start(day)) {
            require(due, "a day closed early");
        } catch {
            return require(!due, "S4: a day that was due did not close");
        }
        if (books[day].closed) return;
        books[day].closed = true;
        _split(day, books[day].received);
    }

    function _withdraw(address payee) internal {
        if (settlement.creditOf(payee) == 0) return;
        if (_oneIn(2)) return settlement.push(payee);
        VM.prank(payee);
        settlement.withdraw(payee);
    }

    function _termsOf(uint256 day) internal view returns (ISettlement.Terms storage) {
        return _terms[_termsIndex(day)];
    }

    function _today() internal view returns (uint256) {
        return (block.timestamp - FIRST_DAY) / 1 days;
    }

    function _start(uint256 day) internal pure returns (uint40) {
        return uint40(FIRST_DAY + day * 1 days);
    }

    function _payee(uint256 which) internal pure returns (address) {
        return address(uint160(0x100 + which));
    }

    function _setTerms(uint256 day) private {
        if (_termsFrom[_terms.length - 1] > _today()) {
            _terms.pop();
            _termsFrom.pop();
            _owingFrom.pop();
        }
        ISettlement.Terms memory terms = _terms[_terms.length - 1];
        bytes32 before = _whoIsPaid(terms);
        if (_oneIn(5)) terms.owner = _payee(_roll(4));
        if (_oneIn(5)) terms.powerPayee = _payee(_roll(4));
        if (_oneIn(5)) terms.feePayee = _payee(_roll(4));
        if (_oneIn(5)) terms.feeBps = uint16(_roll(10_001));
        (terms.tariffUsdcPerKwh, terms.maxWhPerMachineHour) = (uint32(_anySize(26)), uint32(_roll(100_001)));
        settlement.setTerms(SITE, _start(day), terms);
        while (_start(day) < block.timestamp + 30 days) ++day;
        _terms.push(terms);
        _termsFrom.push(day);
        _owingFrom.push(_whoIsPaid(terms) == before ? _owingFrom[_owingFrom.length - 1] : day);
    }

    function _whoIsPaid(ISettlement.Terms memory terms) private pure returns (bytes32) {
        return keccak256(abi.encode(terms.owner, terms.powerPayee, terms.feePayee, terms.feeBps));
    }

    /// @dev Credits the last `amount` of the day's receipts.
    function _split(uint256 day, uint256 amount) private {
        (Book storage book, ISettlement.Terms storage terms) = (books[day], _termsOf(day));
        uint256 power = _payPower(day, amount);
        book.power += power;
        uint256 fee = (book.received - book.power) * terms.feeBps / 10_000 - book.fee;
        book.fee += fee;
        earned[terms.powerPayee] += power;
        earned[terms.feePayee] += fee;
        earned[terms.owner] += amount - power - fee;
        held -= amount;
        if (amount != 0 && _termsIndex(day) != 0) _note("credits under later terms");
    }

    /// @dev Fills the power of one day after another, for as long as the rules let this money reach them.
    function _payPower(uint256 day, uint256 amount) private returns (uint256 power) {
        (uint256[] memory energy, uint256 gross) = _addUp(day);
        uint256 above = _min(amount, books[day].received - _min(books[day].received, gross));
        (uint256 owed, uint256 from) = (0, _owingFrom[_termsIndex(day)]);
        for (uint256 each = from; each < energy.length; ++each) {
            bool isLater = each > day;
            if (isLater) {
                if (each >= invoicedFrom || _termsIndex(each) != _termsIndex(day)) break;
                if (_start(each + 1) > _posts[_posts.length - 1].end) break;
            }
            owed += energy[each] * _termsOf(each).tariffUsdcPerKwh / 1000;
            uint256 part = isLater ? _min(above, amount - power) : amount - power;
            part = _min(owed - _min(owed, _powerPaid[from]), part);
            if (part == 0) continue;
            _powerPaid[from] += part;
            (power, _daysPaid) = (power + part, _max(_daysPaid, each + 1));
            if (isLater) above -= part;
            if (each != day) {
                _note(isLater ? bytes32("later days' power paid") : bytes32("earlier days' power paid"));
            }
        }
    }

    function _addUp(uint256 day) private view returns (uint256[] memory energy, uint256 gross) {
        energy = new uint256[](_posts.length == 0 ? 0 : _today() + 1);
        for (uint256 i; i < _posts.length; ++i) {
            Post storage one = _posts[i];
            for (uint256 time = one.start; time < one.end && !one.voided;) {
                uint256 each = (time - FIRST_DAY) / 1 days;
                uint256 count = (_min(one.end, _start(each + 1)) - time) / 1 hours;
                energy[each] += count * _min(one.energyWh, _termsOf(each).maxWhPerMachineHour);
                if (each == day) gross += count * one.grossUsdc;
                time += count * 1 hours;
            }
        }
    }

    /// @dev Often the day that was picked last, so that days are both closed and paid.
    function _pickDay() private returns (uint256) {
        if (_oneIn(2)) latestDay = _today() - _roll(_oneIn(2) ? _today() + 1 : _min(_today(), 20) + 1);
        return latestDay;
    }

    /// @dev Spread over every size, so that many payments fall short of the power.
    function _anySize(uint256 bits) private returns (uint256) {
        return _roll(1 << bits) >> _roll(bits);
    }

    function _takeNextKey() private {
        registry.nameKey(SITE, address(++_key));
        VM.prank(address(_key));
        registry.acceptKey(SITE);
    }

    function _termsIndex(uint256 day) private view returns (uint256 index) {
        index = _terms.length - 1;
        while (_termsFrom[index] > day) --index;
    }
}
