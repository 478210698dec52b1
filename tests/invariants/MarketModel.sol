// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {MarketWorld} from "./MarketWorld.sol";

/// @dev What the market should hold, and what its bonds answer for. With `MarketBilling` it is the model, which
/// follows the interfaces' NatSpec, calls no contract and shares no code with them.
abstract contract MarketModel is MarketWorld {
    /// @dev What a booking or an extension bought.
    struct Term {
        uint256 length;
        uint256 rate;
        uint256 discount;
    }

    enum Ender {
        Other,
        Renter,
        Provider
    }

    /// @dev A booking. `judged` and `missed` have a bit for each hour that it touches.
    struct Deal {
        uint256 id;
        bool isLease;
        bool open;
        bool shed;
        // It was settled while its provider was evicted, so a missed hour costs no penalty.
        bool excused;
        Ender endedBy;
        uint256 renter;
        uint256 provider;
        uint256 machine;
        uint256 mask;
        uint256 gpus;
        uint256 meter;
        uint256 bookedAt;
        uint256 notice;
        uint256 cancelledAt;
        uint256 start;
        uint256 end;
        uint256 locked;
        uint256 judged;
        uint256 missed;
        // Of a lease, the rate times the confirmed seconds.
        uint256 confirmed;
        uint256 earned;
        uint256 paid;
        uint256 heldDiscount;
        uint256 penaltyDue;
    }

    struct Stake {
        uint256 agent;
        uint256 amount;
        uint256 leaving;
        uint256 leavesAt;
        uint256 since;
        uint256 until;
        // When each post that it was slashed for was made.
        uint256[] slashedPosts;
        mapping(address custodianKey => uint256) vouchedAt;
        mapping(address custodianKey => uint256) disownedAt;
        mapping(uint256 meterKey => bool) vouchesFor;
    }

    struct Post {
        uint256 postedAt;
        address key;
        bool byGovernance;
        bool slashed;
    }

    /// @dev `key` is the private one.
    struct MeterKey {
        uint256 key;
        uint256 fromHour;
    }

    uint256 internal constant NEVER = type(uint40).max;

    /// @dev Free and locked together.
    uint256[HOLDERS] internal worth;
    mapping(uint256 provider => Stake) internal stakes;
    mapping(uint256 id => Deal) internal deals;
    mapping(uint256 id => Term[]) internal terms;
    uint256 internal dealCount;
    /// @dev The last is the one that was booked or extended last.
    uint256[] internal openIds;

    uint256[2] internal operators = [2, 4];
    /// @dev Each site's custodian key, and its latest that was not governance's own.
    address[2] internal siteKeys;
    address[2] internal ownKeys;
    MeterKey[][4] internal meters;
    uint256[4] internal retiresAt = [NEVER, NEVER, NEVER, NEVER];
    mapping(uint256 site => mapping(uint256 hour => Post)) internal posts;

    function _takeVouch(uint256 provider) internal {
        (Stake storage stake, uint256 site) = (stakes[provider], _siteOf(provider));
        if (stake.vouchedAt[ownKeys[site]] == 0) stake.vouchedAt[ownKeys[site]] = block.timestamp;
        stake.disownedAt[ownKeys[site]] = NEVER;
        for (uint256 machine = 2 * site; machine < 2 * site + 2; ++machine) {
            for (uint256 i; i < meters[machine].length; ++i) {
                stake.vouchesFor[meters[machine][i].key] = true;
            }
        }
    }

    function _takeEviction(uint256 provider) internal {
        Stake storage stake = stakes[provider];
        if (stake.until == 0) stake.until = block.timestamp;
        if (stake.leaving == 0 && _freeBond(provider) != 0) _leave(stake, _freeBond(provider));
    }

    function _takeSlash(uint256 provider, uint256 challenger) internal {
        Stake storage stake = stakes[provider];
        uint256 loss = (stake.amount + stake.leaving + 9) / 10;
        if (stake.leaving != 0) _note("slashes of a leaving bond");
        if (stake.until != 0) _note("slashes of an evicted bond");
        _debitBond(provider, loss);
        worth[challenger] += loss / 5;
        worth[TREASURY] += loss - loss / 5;
        _note("slashes");
        _takeShedding(provider);
    }

    function _takeShedding(uint256 provider) internal {
        Stake storage stake = stakes[provider];
        uint256 reserved = _reserved(provider);
        uint256 count;
        for (uint256 i = openIds.length; reserved > stake.amount; --i) {
            Deal storage deal = deals[openIds[i - 1]];
            if (deal.provider != provider || deal.shed) continue;
            if (++count > 16) return _note("sheddings left unfinished");
            deal.shed = true;
            _endBy(deal, stake.until == 0 ? block.timestamp : stake.until);
            reserved -= deal.locked;
            _note("bookings shed");
        }
    }

    function _debitBond(uint256 provider, uint256 loss) internal {
        Stake storage stake = stakes[provider];
        uint256 ofLeaving = _min(loss, stake.leaving);
        stake.leaving -= ofLeaving;
        stake.amount -= loss - ofLeaving;
        worth[provider] -= loss;
    }

    function _leave(Stake storage stake, uint256 amount) internal {
        stake.amount -= amount;
        stake.leaving += amount;
        stake.leavesAt = block.timestamp + 8 days;
    }

    function _endBy(Deal storage deal, uint256 time) internal returns (bool isSooner) {
        isSooner = time < deal.end;
        if (isSooner) (deal.end, deal.endedBy) = (time, Ender.Other);
    }

    function _unlist(uint256 id) internal {
        uint256 i;
        while (openIds[i] != id) ++i;
        for (; i + 1 < openIds.length; ++i) {
            openIds[i] = openIds[i + 1];
        }
        openIds.pop();
    }

    /// @dev The provider whose bond answers for the post, or `NOBODY`. The second operator vouched later.
    function _answerFor(uint256 site, Post storage post) internal view returns (uint256 provider) {
        for (provider = 2 * site + 3; provider >= 2 * site + 2; --provider) {
            Stake storage stake = stakes[provider];
            uint256 from = _max(stake.since, stake.vouchedAt[post.key]);
            uint256 to = _min(stake.until == 0 ? NEVER : stake.until, stake.disownedAt[post.key]);
            if (stake.since != 0 && from <= post.postedAt && post.postedAt <= to) return provider;
        }
        return NOBODY;
    }

    function _meterNow(uint256 machine) internal view returns (uint256) {
        uint256 i = meters[machine].length - 1;
        while (meters[machine][i].fromHour > block.timestamp) --i;
        return meters[machine][i].key;
    }

    /// @dev When a meter key other than the booking's starts, or its machine retires.
    function _signsUntil(Deal storage deal) internal view returns (uint256 until) {
        until = retiresAt[deal.machine];
        MeterKey[] storage keys = meters[deal.machine];
        for (uint256 i = keys.length - 1; keys[i].fromHour > deal.bookedAt; --i) {
            if (keys[i].key != deal.meter) until = _min(until, keys[i].fromHour);
        }
    }

    /// @dev It counts the endings that the market has yet to record.
    function _hasEnded(Deal storage deal) internal view returns (bool) {
        return deal.end <= block.timestamp || stakes[deal.provider].until != 0
            || _signsUntil(deal) <= block.timestamp;
    }

    function _reserved(uint256 provider) internal view returns (uint256 total) {
        for (uint256 i; i < openIds.length; ++i) {
            Deal storage deal = deals[openIds[i]];
            if (deal.provider == provider && !deal.shed) total += deal.locked;
        }
    }

    function _freeBond(uint256 provider) internal view returns (uint256) {
        return stakes[provider].amount - _min(stakes[provider].amount, _reserved(provider));
    }

    function _isProvider(uint256 site, uint256 who) internal view returns (bool) {
        return stakes[who].since != 0 && _siteOf(who) == site;
    }

    function _speaksFor(Deal storage deal, uint256 who) internal view returns (bool) {
        return who == deal.provider || who == stakes[deal.provider].agent;
    }

    function _ref(uint256 id) internal view returns (bytes32) {
        return keccak256(abi.encode(block.chainid, _ruleOf(deals[id]), id));
    }

    function _ruleOf(Deal storage deal) internal view returns (address) {
        return deal.isLease ? address(leases) : address(rentals);
    }
}
