// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {ISettlement} from "../../contracts/interfaces/ISettlement.sol";
import {SettlementHandler} from "./SettlementHandler.sol";
import {VM} from "./Vm.sol";

/// @dev The numbers are those of SECURITY.md.
contract SettlementInvariants is SettlementHandler {
    function setUp() external {
        _deployAll();
        _weigh(this.pay.selector, 4);
        _weigh(this.wait.selector, 3);
        _weigh(this.post.selector, 3);
        _weigh(this.close.selector, 3);
        _weigh(this.setTerms.selector, 1);
        _weigh(this.revoke.selector, 1);
        _weigh(this.recount.selector, 1);
        _weigh(this.startInvoicing.selector, 1);
        _weigh(this.withdraw.selector, 1);
    }

    /// forge-config: default.invariant.runs = 40
    /// forge-config: default.invariant.dictionary-weight = 0
    /// forge-config: default.invariant.include-storage = false
    /// forge-config: default.invariant.include-push-bytes = false
    function invariant_S1_to_S5_moneyIsAllThereAndSplitAsTheTermsSay() public view {
        _checkDay(latestDay);
        uint256 owed = held;
        for (uint256 i; i < 4; ++i) {
            uint256 credit = settlement.creditOf(_payee(i));
            require(
                credit + dollar.balanceOf(_payee(i)) == earned[_payee(i)], "S2: a payee has the wrong sum"
            );
            owed += credit;
        }
        require(dollar.balanceOf(address(settlement)) == owed, "S1: the balance is not what is owed");
    }

    function afterInvariant() external {
        uint256 today = _today();
        VM.warp(block.timestamp + 15 days);
        for (uint256 day; day <= today; ++day) {
            if (books[day].received == 0) continue;
            if (!books[day].closed) _close(day);
            _checkDay(day);
        }
        for (uint256 i; i < 4; ++i) {
            _withdraw(_payee(i));
        }
        invariant_S1_to_S5_moneyIsAllThereAndSplitAsTheTermsSay();
        require(dollar.balanceOf(address(settlement)) == 0, "S4: money was left behind");

        _addUpRun();
        _requireReached("earlier days' power paid", 4000);
        _requireReached("later days' power paid", 4000);
        _requireReached("credits under later terms", 4000);
        _requireReached("payments for an invoiced day", 4000);
    }

    function _checkDay(uint256 day) private view {
        ISettlement.Day memory shown = settlement.getDays(SITE, _start(day), 1)[0];
        require(shown.received == books[day].received, "S1: a day's receipts are not what was paid");
        require(
            shown.credited.power == books[day].power && shown.credited.fee == books[day].fee,
            "S2: a day shows the wrong split"
        );
        require(
            keccak256(abi.encode(settlement.getTerms(SITE, _start(day))))
                == keccak256(abi.encode(_termsOf(day))),
            "S3: a day's terms changed, or began without notice"
        );
    }
}
