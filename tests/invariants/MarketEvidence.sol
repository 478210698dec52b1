// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IBillingRule} from "../../contracts/interfaces/IBillingRule.sol";
import {MarketEndings} from "./MarketEndings.sol";

/// @dev Plays the meters, and whoever brings their tallies to the chain or forges them.
abstract contract MarketEvidence is MarketEndings {
    /// @dev Up to three tallies go to both rules, and each passes over the other's.
    function claim(uint256 seed) external step(seed) {
        IBillingRule.Tally[] memory tallies = new IBillingRule.Tally[](1 + _roll(3));
        for (uint256 i; i < tallies.length; ++i) {
            Deal storage deal = _servedDeal();
            if (deal.id == 0) continue;
            tallies[i] = _count(deal);
            tallies[i].signature = _sign(deal.meter, _digest(tallies[i], deal.machine, deal.id));
        }
        _claim(tallies, address(leases));
        _claim(tallies, address(rentals));
        Deal storage first = deals[tallies[0].id];
        if (_isFailing(first)) _cancel(first, first.renter);
    }

    function forge(uint256 seed) external step(seed) {
        Deal storage deal = _servedDeal();
        if (!deal.open) return;
        IBillingRule.Tally[] memory tallies = new IBillingRule.Tally[](1);
        IBillingRule.Tally memory tally = tallies[0] = _count(deal);
        MeterKey[] storage keys = meters[deal.machine];
        (uint256 key, uint256 kind) = (keys[keys.length - 1].key, _roll(7));
        if (key != deal.meter) _note("tallies of a later meter key");
        else if (kind == 0) key = 1 + _roll(ACCOUNTS);
        else if (kind == 1) key = _meterNow(deal.machine ^ 1);
        // The last hour is under way, or the hours are not whole ones.
        if (kind == 2) {
            tally.firstHour = uint64(_hourOf(block.timestamp) - (tally.gpuMinutes.length - 1) * 1 hours);
        }
        if (kind == 3) tally.firstHour -= 1 minutes;
        tally.signature =
            _sign(key, _digest(tally, deal.machine ^ (kind == 4 ? 1 : 0), deal.id - (kind == 5 ? 1 : 0)));
        if (kind == 6) tally.gpuMinutes[0] ^= 64;

        if (_try(
                _oneIn(2) ? GOVERNANCE : _roll(ACCOUNTS),
                _ruleOf(deal),
                abi.encodeCall(leases.claim, (tallies))
            )) {
            revert(key != deal.meter ? "M11: another key's tally was taken" : "M2: a bad tally was taken");
        }
        _note("forged tallies");
    }

    function _claim(IBillingRule.Tally[] memory tallies, address rule) private {
        bool done = _try(_roll(ACCOUNTS), rule, abi.encodeCall(leases.claim, (tallies)));
        require(done, "M14: a good tally was refused");
        for (uint256 i; i < tallies.length; ++i) {
            Deal storage deal = deals[tallies[i].id];
            if (deal.id == 0 || _ruleOf(deal) != rule) continue;
            uint256 earned = deal.earned;
            if (deal.open) _takeEndings(deal);
            for (uint256 n; n < tallies[i].gpuMinutes.length; ++n) {
                _takeHour(deal, tallies[i].firstHour + n * 1 hours, tallies[i].gpuMinutes[n]);
            }
            if (deal.open) _reckon(deal);
            if (deal.earned == earned) continue;
            if (paused || frozen == deal.provider) _note("payments past a blocked token");
            if (deal.shed) _note("payments after shedding");
        }
        for (uint256 i; i < tallies.length; ++i) {
            Deal storage deal = deals[tallies[i].id];
            if (deal.id != 0 && _ruleOf(deal) == rule) _checkCharge(deal);
        }
    }

    /// @dev Every hour so far, or a few that may overlap other tallies and lie outside the booking.
    function _count(Deal storage deal) private returns (IBillingRule.Tally memory tally) {
        uint256 last = _hourOf(_min(block.timestamp - 1 hours, deal.end + 1 hours));
        uint256 first = _max(_min(_hourOf(deal.bookedAt) - _roll(2) * 1 hours, last), last - 167 hours);
        uint256 count = (last - first) / 1 hours + 1;
        if (_oneIn(2)) {
            uint256 skipped = _roll(count);
            (first, count) = (first + skipped * 1 hours, _min(count - skipped, 1 + _roll(4)));
        }
        (tally.id, tally.firstHour, tally.gpuMinutes) = (deal.id, uint64(first), new uint16[](count));
        bool lies = _oneIn(8);
        for (uint256 n; n < count; ++n) {
            tally.gpuMinutes[n] = lies ? type(uint16).max : uint16(_seen(deal, first + n * 1 hours));
        }
    }

    /// @dev Half of all bookings are served in full. The others lose minutes in some hours or in most.
    function _seen(Deal storage deal, uint256 hour) private returns (uint256 seen) {
        (uint256 from, uint256 to) = _part(deal, hour);
        seen = _tops(from, to) * deal.gpus;
        if (deal.id % 4 < 2 || seen == 0) return seen;
        if (deal.id % 4 == 3) return _roll(seen);
        // Three minutes lost on every GPU just meet the SLA.
        if (_oneIn(2)) seen -= _min(seen, _oneIn(2) ? 3 * deal.gpus + _roll(2) : _roll(2 * seen));
    }

    /// @dev One that has had an hour end, if a few tries find one.
    function _servedDeal() private returns (Deal storage deal) {
        deal = _anyDeal();
        for (uint256 i; i < 3 && (deal.start == 0 || deal.start >= _hourOf(block.timestamp)); ++i) {
            deal = _anyDeal();
        }
    }

    function _digest(IBillingRule.Tally memory tally, uint256 machine, uint256 id)
        private
        view
        returns (bytes32)
    {
        bytes memory domain = abi.encode(
            keccak256("EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"),
            keccak256("Sledger"),
            keccak256("1"),
            block.chainid,
            ledger
        );
        bytes memory fields = abi.encode(
            keccak256("Tally(bytes32 machineId,bytes32 holder,uint64 firstHour,uint16[] gpuMinutes)"),
            _machineId(machine),
            _ref(id),
            tally.firstHour,
            keccak256(abi.encodePacked(tally.gpuMinutes))
        );
        return keccak256(abi.encodePacked(hex"1901", keccak256(domain), keccak256(fields)));
    }
}
