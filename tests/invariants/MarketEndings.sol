// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IMarket} from "../../contracts/interfaces/IMarket.sol";
import {IRentals} from "../../contracts/interfaces/IRentals.sol";
import {MarketBookings} from "./MarketBookings.sol";

/// @dev Plays either side as it ends a booking early, and the keeper who settles it.
abstract contract MarketEndings is MarketBookings {
    function cancel(uint256 seed) external step(seed) {
        Deal storage deal = _runningDeal();
        for (uint256 i; i < 3 && (deal.isLease || deal.start > block.timestamp); ++i) {
            deal = _runningDeal();
        }
        if (_oneIn(16)) _swapOperator(deal.machine / 2);
        _cancel(deal, _mostly(deal.renter));
    }

    function end(uint256 seed) external step(seed) {
        Deal storage deal = _oneIn(2) ? _anyDeal() : _runningDeal();
        _end(deal, _mostly(_oneIn(3) ? deal.renter : _voice(deal.provider)));
    }

    /// @dev The keeper looks at one booking, or sweeps those that have ended.
    function settle(uint256 seed) external step(seed) {
        uint256 who = _roll(ACCOUNTS);
        if (_oneIn(2)) return _settle(_anyDeal(), who);
        for (uint256 i = openIds.length; i != 0; --i) {
            if (_hasEnded(deals[openIds[i - 1]])) _settle(deals[openIds[i - 1]], who);
        }
    }

    /// @dev An account calls what only the rules and the Challenges may.
    function poseAsRule(uint256 seed) external step(seed) {
        (Deal storage deal, uint256 who) = (_anyDeal(), _oneIn(2) ? GOVERNANCE : _roll(ACCOUNTS));
        IMarket.Update memory refund;
        bytes memory slash =
            abi.encodeCall(market.slash, (_siteId(deal.machine / 2), accounts[deal.provider], accounts[who]));
        require(
            !_try(who, address(market), abi.encodeCall(market.update, (deal.id, refund)))
                && !_try(who, address(market), slash),
            "M10: an account acted as a part of the market"
        );
    }

    function _cancel(Deal storage deal, uint256 who) internal {
        bool done = _try(who, address(rentals), abi.encodeCall(rentals.cancel, (deal.id)));
        if (!deal.open || deal.isLease || who != deal.renter) return require(!done, "M10: cancel");
        if (!done) {
            return require(_hasEnded(deal) || !_outlastsNotice(deal), "M13: a renter could not cancel");
        }
        _takeEndings(deal);
        if (_outlastsNotice(deal)) _takeCancel(deal);
        else require(_hasEnded(deal), "M13: a cancel that ends nothing was taken");
        _reckon(deal);
        _checkCharge(deal);
    }

    function _end(Deal storage deal, uint256 who) internal {
        bool done = _try(who, _ruleOf(deal), abi.encodeCall(leases.end, (deal.id)));
        bool allowed = deal.open && (_speaksFor(deal, who) || (deal.isLease && who == deal.renter));
        if (!done && who != deal.provider && refusal == IRentals.AgentLimitReached.selector) return;
        require(done == allowed, "M10: end");
        if (!done) return;
        if (deal.isLease) {
            _endBy(deal, block.timestamp);
        } else {
            _takeEndings(deal);
            _takeProvidersEnding(deal);
        }
        _reckon(deal);
        _checkCharge(deal);
    }

    function _settle(Deal storage deal, uint256 who) internal {
        require(_try(who, _ruleOf(deal), abi.encodeCall(leases.settle, (deal.id))) == deal.open, "M5: settle");
        if (!deal.open) return;
        _takeEndings(deal);
        _reckon(deal);
        _checkCharge(deal);
    }

    /// @dev The two bounds stand by themselves: they would hold even if the exact sum were modelled wrongly.
    function _checkCharge(Deal storage deal) internal {
        uint256 paid = deal.isLease ? leases.getLease(deal.id).charged : rentals.getAccount(deal.id).paid;
        require(paid >= deal.earned, "M14: an hour that was proved in time was not paid");
        require(
            deal.cancelledAt == 0 || paid <= _mostAfterCancel(deal), "M13: a renter paid too much to leave"
        );
        require(paid == deal.paid, "M2: a booking paid the wrong sum");
        _checkLocked(deal);
    }

    function _outlastsNotice(Deal storage deal) private view returns (bool) {
        return _price(deal, deal.start, deal.end) > _price(deal, deal.start, _leavesAt(deal));
    }

    /// @dev The time up to the notice's end, less missed hours, and never more than was locked. The term that was
    /// cut short is at its full rate, unless an hour was missed.
    function _mostAfterCancel(Deal storage deal) private view returns (uint256) {
        uint256 left = _max(deal.cancelledAt + deal.notice, deal.start) - deal.start;
        (uint256 most, uint256 total) = (0, 0);
        for (uint256 i; i < terms[deal.id].length; ++i) {
            Term storage term = terms[deal.id][i];
            uint256 used = _min(left, term.length);
            most += used * (term.rate + (used < term.length && deal.missed == 0 ? term.discount : 0));
            (total, left) = (total + term.length * term.rate, left - used);
        }
        most = _min(most, total) * deal.gpus / 1 hours;
        for (uint256 n; deal.missed >> n != 0; ++n) {
            (uint256 from, uint256 to) = _part(deal, deal.start + n * 1 hours);
            if (deal.missed >> n & 1 == 1) most -= _price(deal, from, to);
        }
        return most;
    }
}
