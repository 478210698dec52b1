// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ISettlement} from "../../contracts/interfaces/ISettlement.sol";
import {SITE, SettlementHandler} from "./SettlementHandler.sol";
import {VM} from "./Vm.sol";

/// @dev The numbers are those of SECURITY.md.
contract SettlementInvariants {
    SettlementHandler private handler;
    ISettlement private settlement;

    function setUp() external {
        VM.warp(1_790_000_000);
        handler = new SettlementHandler();
        settlement = handler.SETTLEMENT();
    }

    function targetContracts() external view returns (address[] memory targets) {
        targets = new address[](1);
        targets[0] = address(handler);
    }

    /// forge-config: default.invariant.runs = 48
    function invariant_S1_to_S4_moneyIsAllThereAndSplitAsTheTermsSay() external view {
        ISettlement.Day[] memory shown = settlement.getDays(SITE, handler.FIRST_DAY(), handler.daysBegun());
        uint256 held;
        uint256[4] memory earned;
        for (uint40 i; i < shown.length; ++i) {
            ISettlement.Day memory day = shown[i];
            uint40 start = handler.FIRST_DAY() + i * 1 days;
            ISettlement.Terms memory terms = settlement.getTerms(SITE, start);
            require(keccak256(abi.encode(terms)) == handler.termsAtStart(start), "S3: a day's terms changed");
            require(day.received == handler.paid(start), "S1: a day's receipts are not what was paid");
            if (!day.closed) {
                held += day.received;
                continue;
            }
            uint256 power = day.received < day.powerLine ? day.received : day.powerLine;
            uint256 fee = (day.received - power) * terms.feeBps / 10_000;
            earned[uint160(terms.powerPayee) % 4] += power;
            earned[uint160(terms.feePayee) % 4] += fee;
            earned[uint160(terms.owner) % 4] += day.received - power - fee;
        }
        for (uint256 i; i < 4; ++i) {
            address payee = handler.payee(i);
            uint256 credit = settlement.creditOf(payee);
            require(credit + handler.DOLLAR().balanceOf(payee) == earned[i], "S2: a payee has the wrong sum");
            held += credit;
        }
        require(
            handler.DOLLAR().balanceOf(address(settlement)) == held, "S1: the balance is not what is owed"
        );
    }

    function afterInvariant() external {
        uint256 count = handler.daysBegun();
        VM.warp(block.timestamp + 15 days);
        for (uint40 i; i < count; ++i) {
            settlement.closeDay(SITE, handler.FIRST_DAY() + i * 1 days);
        }
        for (uint256 i; i < 4; ++i) {
            handler.withdraw(i);
        }
        require(handler.DOLLAR().balanceOf(address(settlement)) == 0, "S4: money was left behind");
    }
}
