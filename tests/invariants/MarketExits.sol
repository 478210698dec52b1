// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {MarketEvidence} from "./MarketEvidence.sol";
import {VM} from "./Vm.sol";

/// @dev M5. Each party in turn gets its money out with calls of its own, and then all of that is undone.
abstract contract MarketExits is MarketEvidence {
    address private constant SPARE_ADDRESS = address(0xA11CE);

    error GotOut();

    function exitOne(uint256 seed) external step(seed) {
        _rehearse(_roll(TREASURY));
    }

    /// @dev Always reverts, which is a cheaper way back than a snapshot.
    function windDown(uint256 who) external {
        uint256[] memory ids = openIds;
        uint256 last = block.timestamp;
        for (uint256 i; i < ids.length; ++i) {
            Deal storage deal = deals[ids[i]];
            if (deal.renter != who && deal.provider != who) ids[i] = 0;
            else if (deal.isLease) _end(ids[i], who);
            else if (deal.end > last) last = deal.end;
        }
        VM.warp((last + 1 hours - 1) / 1 hours * 1 hours + 24 hours);
        for (uint256 i; i < ids.length; ++i) {
            // A long rental takes two calls.
            for (uint256 calls; calls < 2 && deals[ids[i]].open; ++calls) {
                _settle(ids[i], who);
            }
            require(!market.getBooking(ids[i]).isOpen, "M5: a booking did not time out");
        }
        for (uint256 site; site < 2; ++site) {
            Stake storage stake = stakes[site];
            // An evicted bond may need two cool-downs: one for what was leaving, and one for the rest.
            for (uint256 i; i < 2 && stake.provider == who && stake.amount + stake.leaving != 0; ++i) {
                if (operators[site] == who) _unbond(site, who, stake.amount);
                else _evict(site, who);
                VM.warp(block.timestamp + 8 days);
                _collect(site, who);
            }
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
