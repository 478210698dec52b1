// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IMarket} from "../../contracts/interfaces/IMarket.sol";
import {MarketMoney} from "./MarketMoney.sol";
import {VM} from "./Vm.sol";

/// @dev Sets offers and moves the clock, which are the only two things that may move a rate.
abstract contract MarketPrices is MarketMoney {
    /// @dev A provider's offer.
    struct Listing {
        uint32 offerId;
        uint256 notice;
        uint256 floor;
        uint256 ceiling;
        uint256 rate;
    }

    mapping(uint256 provider => Listing) internal listings;

    function setOffer(uint256 seed) external step(seed) {
        uint256 provider = _anyProvider();
        _setOffer(_siteOf(provider), _mostly(provider));
    }

    function wait(uint256 seed) external step(seed) {
        uint256 kind = _roll(100);
        uint256 time = block.timestamp;
        if (kind < 20) time += _roll(10 minutes);
        else if (kind < 50) time += _roll(2 hours);
        else if (kind < 75) time += 1 hours - time % 1 hours - _roll(2);
        else if (kind < 82) time += _roll(30 hours);
        else if (kind < 99) time = _deadline() + _roll(2);
        else time += 7 days + _roll(2 days);
        if (time > block.timestamp) _warp(time);
    }

    function _setOffer(uint256 site, uint256 who) internal {
        IMarket.Policy memory policy;
        policy.capacity = uint32(_oneIn(5) ? _roll(8) : 8);
        policy.floor = uint64(_oneIn(8) ? 1000 : 1000 + _roll(1e6));
        policy.ceiling = uint64(policy.floor + (_oneIn(5) ? 0 : _roll(3e6)));
        policy.targetPercent = uint8(1 + _roll(_oneIn(2) ? 30 : 99));
        (policy.maxEpochs, policy.dayDiscountBps, policy.weekDiscountBps) = (168, 500, 1000);
        uint256 rate = _oneIn(4) ? 0 : _roll(3e6);
        uint8 notice = uint8(_oneIn(4) ? 24 : _oneIn(8) ? 72 : _roll(4));
        bytes memory data =
            abi.encodeCall(market.setOffer, (_siteId(site), MODEL, uint64(rate), policy, notice, ""));
        bool done = _try(who, address(market), data);
        require(done == _isProvider(site, who), "M10: setOffer");
        if (!done) return;

        uint32 offerId = listings[who].offerId != 0 ? listings[who].offerId : market.offerCount();
        listings[who] = Listing(offerId, notice, policy.floor, policy.ceiling, _rateOf(offerId));
    }

    function _warp(uint256 time) internal {
        uint256 steps = time / 1 hours - block.timestamp / 1 hours;
        VM.warp(time);
        for (uint256 provider = 2; provider < TREASURY && steps != 0; ++provider) {
            Listing storage listing = listings[provider];
            uint256 rate = _rateOf(listing.offerId);
            (uint256 low, uint256 high) = (listing.rate, listing.rate);
            for (uint256 i; i < steps && (rate < low || rate > high); ++i) {
                (low, high) = (low - low / 8, high + high / 8);
            }
            require(low <= rate && rate <= high, "M7: a rate moved by more than a step an hour");
            if (rate != listing.rate) {
                _note(rate > listing.rate ? bytes32("rates up") : bytes32("rates down"));
            }
            listing.rate = rate;
        }
    }

    function _rateOf(uint32 offerId) internal view returns (uint256) {
        return market.getOffer(offerId).price.rate;
    }

    /// @dev The last second before something starts to be allowed, or stops.
    function _deadline() private returns (uint256) {
        uint256 leavesAt = stakes[_anyProvider()].leavesAt;
        if (leavesAt != 0 && _oneIn(32)) return leavesAt - 1;
        if (_oneIn(32)) return posts[CHEAT][_hourOf(block.timestamp) - 2 hours].postedAt + 7 days;
        uint256[] storage slashed = stakes[operators[CHEAT]].slashedPosts;
        if (slashed.length != 0 && _oneIn(6)) return slashed[slashed.length - 1] + 1 days - 1;
        if (openIds.length == 0) return block.timestamp;
        Deal storage deal = deals[openIds[_roll(openIds.length)]];
        return (deal.start != 0 && _oneIn(6) ? _hourOf(deal.start) + 1 hours + 7 days : deal.end) - 1;
    }
}
