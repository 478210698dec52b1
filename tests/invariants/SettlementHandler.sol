// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ILedger} from "../../contracts/interfaces/ILedger.sol";
import {IRegistry} from "../../contracts/interfaces/IRegistry.sol";
import {ISettlement} from "../../contracts/interfaces/ISettlement.sol";
import {ITestDollar, deploy} from "./Deploy.sol";
import {VM} from "./Vm.sol";

bytes32 constant SITE = "IAD-4";

/// @dev Plays governance, a custodian whose totals are anything at all, a payer, and four payees.
contract SettlementHandler {
    IRegistry private immutable REGISTRY = IRegistry(deploy("Registry", abi.encode(this)));
    ILedger private immutable LEDGER = ILedger(deploy("Ledger", abi.encode(REGISTRY)));
    ITestDollar public immutable DOLLAR = ITestDollar(deploy("TestDollar", abi.encode(6)));
    ISettlement public immutable SETTLEMENT = ISettlement(deploy("Settlement", abi.encode(LEDGER, DOLLAR)));
    uint40 public immutable FIRST_DAY;

    mapping(uint40 day => bytes32) public termsAtStart;
    mapping(uint40 day => uint256) public paid;
    uint160 private _key = 0x1000;

    constructor() {
        REGISTRY.addSite(SITE, 0, address(1), address(0));
        _takeNextKey();
        IRegistry.Enrolment[] memory machines = new IRegistry.Enrolment[](1);
        machines[0] = IRegistry.Enrolment("sled", 8, 0, address(2), "", new string[](0));
        REGISTRY.enrolMachines(SITE, machines);
        DOLLAR.approve(address(SETTLEMENT), type(uint256).max);
        setTerms(0, 0x1B, 100_000, 4000, 1500);
        FIRST_DAY = SETTLEMENT.firstDayOf(SITE);
        _warp(FIRST_DAY);
    }

    function setTerms(uint8 daysAhead, uint8 payees, uint32 tariff, uint32 cap, uint16 feeBps) public {
        ISettlement.Terms memory terms = ISettlement.Terms(
            payee(payees),
            tariff % 1e8,
            cap % 100_001,
            feeBps % 10_001,
            payee(payees >> 2),
            payee(payees >> 4)
        );
        SETTLEMENT.setTerms(SITE, uint40((block.timestamp / 1 days + daysAhead % 3) * 1 days), terms);
    }

    function wait(uint32 time) external {
        _warp(block.timestamp + time % 36 hours);
    }

    function post(uint8 most, uint40 energyWh, uint64 grossUsdc) external {
        uint64 start = LEDGER.nextHour(SITE);
        uint256 due = (block.timestamp - start) / 1 hours;
        ILedger.Summary[] memory summaries = new ILedger.Summary[](due < most % 48 ? due : most % 48);
        for (uint256 i; i < summaries.length; ++i) {
            summaries[i] = ILedger.Summary(0, 0, 1, 0, energyWh, grossUsdc);
        }
        VM.prank(address(_key));
        LEDGER.postHours(SITE, start, summaries);
    }

    function revoke(uint32 ago) external {
        REGISTRY.revokeKey(address(_key), uint40(block.timestamp - ago % 3 days));
        _takeNextKey();
    }

    /// @dev The shift spreads amounts over every size, so that many fall short of the power line.
    function pay(uint8 which, uint64 amount, uint8 shift) external {
        ISettlement.Payment[] memory payments = new ISettlement.Payment[](1);
        payments[0] = ISettlement.Payment(_day(which), uint96(amount >> shift % 64) + 1);
        paid[payments[0].day] += payments[0].amount;
        DOLLAR.mint(address(this), payments[0].amount);
        SETTLEMENT.pay(SITE, payments);
    }

    function close(uint8 which) external {
        uint40 day = _day(which);
        bool due = LEDGER.nextHour(SITE) >= day + 1 days || block.timestamp >= day + 15 days;
        try SETTLEMENT.closeDay(SITE, day) {
            require(due, "a day closed early");
        } catch {
            require(!due, "a day that was due did not close");
        }
    }

    function recount(uint8 which) external {
        try SETTLEMENT.recountDay(SITE, _day(which)) {}
        catch (bytes memory reason) {
            bytes4 fault = bytes4(reason);
            require(fault == ISettlement.DayNotClosed.selector || fault == ISettlement.NothingVoid.selector);
        }
    }

    function withdraw(uint256 which) external {
        address who = payee(which);
        if (SETTLEMENT.creditOf(who) == 0) return;
        VM.prank(who);
        SETTLEMENT.withdraw(who);
    }

    function daysBegun() public view returns (uint256) {
        return (block.timestamp - FIRST_DAY) / 1 days + 1;
    }

    function payee(uint256 which) public pure returns (address) {
        return address(uint160(0x100 + which % 4));
    }

    function _warp(uint256 time) private {
        for (uint40 day = uint40((block.timestamp / 1 days + 1) * 1 days); day <= time; day += 1 days) {
            termsAtStart[day] = keccak256(abi.encode(SETTLEMENT.getTerms(SITE, day)));
        }
        VM.warp(time);
    }

    function _takeNextKey() private {
        REGISTRY.nameKey(SITE, address(++_key));
        VM.prank(address(_key));
        REGISTRY.acceptKey(SITE);
    }

    function _day(uint256 which) private view returns (uint40) {
        return FIRST_DAY + uint40(which % daysBegun()) * 1 days;
    }
}
