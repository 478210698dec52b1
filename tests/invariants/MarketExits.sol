// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {MarketChallenges} from "./MarketChallenges.sol";
import {VM} from "./Vm.sol";

/// @dev M5. Each party in turn gets its money out with calls of its own, and then all of that is undone.
abstract contract MarketExits is MarketChallenges {
    address private constant SPARE_ADDRESS = address(0xA11CE);

    error GotOut();

    function exitOne(uint256 seed) external step(seed) {
        _rehearse(_roll(TREASURY));
    }

    /// @dev Always reverts, which is a cheaper way back than a snapshot.
    function windDown(uint256 who) external {
        uint256[] memory ids = openIds;
        for (uint256 i; i < ids.length; ++i) {
            Deal storage deal = deals[ids[i]];
            if (deal.renter != who && deal.provider != who) ids[i] = 0;
            else if (deal.isLease || deal.provider == who) _end(deal, who);
            else _cancel(deal, who);
        }
        // The longest notice, the rest of its last hour, and the time for evidence.
        VM.warp(block.timestamp + 73 hours + 7 days);
        for (uint256 i; i < ids.length; ++i) {
            if (!deals[ids[i]].open) continue;
            _settle(deals[ids[i]], who);
            require(!market.getBooking(ids[i]).isOpen, "M5: a booking did not time out");
        }
        if (stakes[who].since != 0) {
            _unbond(_siteOf(who), who, stakes[who].amount);
            VM.warp(block.timestamp + 8 days);
            _collect(who, who);
        }

        // Nothing leaves a paused token. A frozen account stays frozen, and names another address.
        if (paused) dollar.setPaused(false);
        if (worth[who] != 0) {
            _try(who, address(market), abi.encodeCall(market.withdraw, (uint128(worth[who]), SPARE_ADDRESS)));
        }
        require(
            dollar.balanceOf(SPARE_ADDRESS) == worth[who], "M5: a party could not get its money out alone"
        );
        revert GotOut();
    }

    function _rehearse(uint256 who) internal {
        uint256 time = block.timestamp;
        (, bytes memory reason) = address(this).call(abi.encodeCall(this.windDown, (who)));
        if (bytes4(reason) != GotOut.selector) {
            assembly ("memory-safe") {
                revert(add(reason, 32), mload(reason))
            }
        }
        VM.warp(time);
        _note("exits");
    }
}
