// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ILedger} from "../../contracts/interfaces/ILedger.sol";
import {IInvoices} from "../../contracts/interfaces/IInvoices.sol";
import {IPayouts} from "../../contracts/interfaces/IPayouts.sol";
import {IRegistry} from "../../contracts/interfaces/IRegistry.sol";
import {ISettlement} from "../../contracts/interfaces/ISettlement.sol";
import {BillingModel} from "./BillingModel.sol";
import {ITestDollar, deploy, deploySettlement} from "./Deploy.sol";
import {VM} from "./Vm.sol";

/// @dev Time, periods, power, owners and moves. This contract is governance, both issuers, and every payer.
abstract contract BillingMachines is BillingModel {
    // The latest id that each machine has had at each site.
    bytes32[MACHINES][2] private _rosters;
    uint40[2] private _closedUntil = [FIRST_DAY, FIRST_DAY];
    uint256 private _idsUsed;

    /// @dev It often lands on either side of the second at which a hold ends.
    function wait(uint256 seed) external step(seed) {
        uint256 time = block.timestamp + _roll(6 days);
        if (issued.length != 0 && _oneIn(3)) time = issued[_roll(issued.length)].bill.heldUntil - _roll(2);
        VM.warp(_max(time, block.timestamp + 1));
    }

    function closePeriod(uint256 seed) external step(seed) {
        _closePeriod(_roll(2));
    }

    function restatePower(uint256 seed) external step(seed) {
        if (periods.length == 0) return;
        Period storage period = periods[periods.length - 1 - _roll(_min(periods.length, 3))];
        if (period.heldUntil == NEVER || _oneIn(3)) return _commitPower(period);
        bool isDue = block.timestamp < period.heldUntil;
        if (!_call(
                address(payouts),
                abi.encodeCall(payouts.cancelPower, (_siteId(period.site), period.start)),
                isDue
            )) return;
        _note("power cancelled");
        if (_oneIn(2)) _commitPower(period);
        else period.heldUntil = NEVER;
    }

    function payPower(uint256 seed) external step(seed) {
        if (periods.length == 0) return;
        (uint256 which, uint256 machine) = (_roll(periods.length), _roll(MACHINES));
        Period storage period = periods[which];
        bytes32 id = period.power.ids[machine];
        if (id == 0 || block.timestamp < period.heldUntil) return;
        payouts.chargePower(_siteId(period.site), period.start, id, _leaf(period.power, machine));
        _bookProof(which, machine);
        uint256 most = _amount();
        uint256 paid = _bookPower(listings[id], listings[id].powerProved, most);
        if (_call(address(payouts), abi.encodeCall(payouts.payPower, (id, most)), paid != 0)) {
            _note("power paid by others");
        }
    }

    function sell(uint256 seed) external step(seed) {
        bytes32 id = currentIds[_roll(MACHINES)];
        Ownership[] storage history = listings[id].ownerships;
        if (history.length == 0) return _list(id);
        Ownership memory next = history[history.length - 1];
        (uint256 seller, uint256 buyer) = (_roll(OWNERS), _roll(OWNERS));
        while (next.shares[seller] == 0) seller = (seller + 1) % OWNERS;
        uint32 sold = _oneIn(3) ? next.shares[seller] : uint32(_roll(next.shares[seller]) + 1);
        next.shares[seller] -= sold;
        next.shares[buyer] += sold;
        bool isValid =
            next.shares[buyer] >= 10_000 && (next.shares[seller] == 0 || next.shares[seller] >= 10_000);
        VM.prank(_payee(seller));
        if (!_call(
                address(payouts), abi.encodeCall(payouts.transferShare, (id, _payee(buyer), sold)), isValid
            )) return;
        // No period starts between midnights.
        next.from = _max(next.from, block.timestamp + 1);
        history.push(next);
        _note("sales");
    }

    function move(uint256 seed) external step(seed) {
        uint256 machine = _roll(MACHINES);
        if (debts[machine] == 0) machine = _roll(MACHINES);
        bytes32 former = currentIds[machine];
        uint256 site = _roll(2);
        registry.retireMachine(former, 0);
        bytes32 id = _enrol(machine, site);
        payouts.move(former, _siteId(site), id);
        (listings[id].former, listings[id].ownerships) = (former, listings[former].ownerships);
        _note(debts[machine] == 0 ? bytes32("moves") : bytes32("moves in debt"));
    }

    function _deployAll() internal {
        VM.warp(FIRST_DAY + 14 hours);
        registry = IRegistry(deploy("Registry", abi.encode(this)));
        dollar = ITestDollar(deploy("TestDollar", abi.encode(6)));
        settlement = deploySettlement(ILedger(deploy("Ledger", abi.encode(registry))), dollar);
        (address first, address second) = settlement.parts();
        (payouts, invoices) = (IPayouts(first), IInvoices(second));
        dollar.mint(address(this), type(uint128).max);
        dollar.approve(address(settlement), type(uint256).max);
        for (uint256 site; site < 2; ++site) {
            registry.addSite(_siteId(site), 0, address(1), address(0));
            payouts.setIssuer(_siteId(site), address(this));
            payouts.setTaxPayee(_siteId(site), _payee(TAX + site));
            ISettlement.Terms memory terms = ISettlement.Terms(
                _payee(UNLISTED + site),
                100_000,
                4000,
                _feeBps(site),
                _payee(POWER + site),
                _payee(FEE + site)
            );
            settlement.setTerms(_siteId(site), 0, terms);
        }
        for (uint256 tenant; tenant < TENANTS; ++tenant) {
            invoices.openAccount(_siteId(tenant), _ref(tenant), _refundAddress(tenant));
        }
        for (uint256 machine; machine < MACHINES; ++machine) {
            bytes32 id = _enrol(machine, machine / 3);
            if (machine % 2 == 1) _list(id);
        }
        VM.warp(FIRST_DAY + 2 days);
        _closePeriod(0);
        _closePeriod(1);
    }

    /// @dev The totals wander, so that a later period can state less than an earlier one.
    function _commitPower(Period storage period) internal {
        for (uint256 machine; machine < MACHINES; ++machine) {
            uint256 most = _oneIn(6) ? 12e6 : 1e6;
            period.power.amounts[machine] = uint64(_roll(most * (period.end - FIRST_DAY) / 1 days));
        }
        (bytes32 root, uint24 count,) = _build(period.power, 0);
        payouts.closePeriod(_siteId(period.site), period.start, period.end, root, count, 0);
        period.heldUntil = block.timestamp + HOLD;
    }

    /// @dev The call must succeed if it `isDue`, and otherwise be refused with an error of the contracts' own.
    function _call(address target, bytes memory data, bool isDue) internal returns (bool done) {
        bytes memory reason;
        (done, reason) = target.call(data);
        require(done || (reason.length >= 4 && bytes4(reason) != 0x4e487b71), "a contract panicked");
        require(
            done == isDue,
            done ? "a call was taken that should be refused" : "B4: a call that was due was refused"
        );
    }

    /// @dev Up to $1,000, and now and then a few units, where rounding shows.
    function _amount() internal returns (uint64) {
        return uint64(1 + _roll(_oneIn(5) ? 20 : 1000e6));
    }

    function _closePeriod(uint256 site) private {
        uint40 start = _closedUntil[site];
        uint256 most = _min((block.timestamp - start) / 1 days, 31);
        if (most == 0) return;
        Period storage period = periods.push();
        _closedUntil[site] = uint40(start + (_oneIn(3) ? 1 + _roll(most) : most) * 1 days);
        (period.site, period.start, period.end) = (site, start, _closedUntil[site]);
        period.power.ids = _rosters[site];
        _commitPower(period);
    }

    function _list(bytes32 id) private {
        Listing storage listing = listings[id];
        Ownership storage ownership = listing.ownerships.push();
        bool isNew = block.timestamp < listing.firstHour;
        ownership.from = isNew ? _closedUntil[listing.site] : block.timestamp + 30 days;
        IPayouts.Share[] memory owners = new IPayouts.Share[](1 + _roll(OWNERS));
        (uint256 left, uint256 first) = (WHOLE, _roll(OWNERS));
        for (uint256 i; i < owners.length; ++i) {
            uint32 share = uint32(i + 1 == owners.length ? left : 10_000 + _roll(300_000));
            owners[i] = IPayouts.Share(_payee((first + i) % OWNERS), share);
            (ownership.shares[(first + i) % OWNERS], left) = (share, left - share);
        }
        bytes32[] memory ids = new bytes32[](1);
        ids[0] = id;
        payouts.setOwners(_siteId(listing.site), ids, owners);
    }

    function _enrol(uint256 machine, uint256 site) private returns (bytes32 id) {
        id = bytes32(bytes(VM.toString(++_idsUsed)));
        IRegistry.Enrolment[] memory enrolments = new IRegistry.Enrolment[](1);
        enrolments[0] = IRegistry.Enrolment(id, 8, 0, address(2), "", new string[](0));
        registry.enrolMachines(_siteId(site), enrolments);
        (currentIds[machine], _rosters[site][machine]) = (id, id);
        (listings[id].site, listings[id].firstHour) = (site, (block.timestamp / 1 hours + 1) * 1 hours);
    }
}
