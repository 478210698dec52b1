// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {MarketCustodians} from "./MarketCustodians.sol";
import {VM} from "./Vm.sol";

/// @dev Plays governance as it lists keys and retires machines, and the providers as they vouch and disown.
abstract contract MarketKeys is MarketCustodians {
    uint256 private _keyCount = FIRST_METER + 4;

    function changeKey(uint256 seed) external step(seed) {
        uint256 site = _roll(2);
        if (_oneIn(2)) {
            uint256 since = block.timestamp - _roll(_oneIn(4) ? 7 days : 3 hours);
            registry.revokeKey(siteKeys[site], uint40(voidSince[siteKeys[site]] = since));
        }
        _rotate(site);
        if (_oneIn(2)) _vouch(site, operators[site]);
    }

    /// @dev Governance lists a new meter key, or takes that back by listing the present one again.
    function changeMeter(uint256 seed) external step(seed) {
        uint256 machine = _roll(4);
        MeterKey[] storage keys = meters[machine];
        uint256 key = _oneIn(4) ? _meterNow(machine) : _keyCount++;
        uint256 fromHour = _hourOf(block.timestamp) + (1 + _roll(3)) * 1 hours;
        registry.setMeterKey(_machineId(machine), CHEATS.addr(key), uint40(fromHour));
        while (keys[keys.length - 1].fromHour >= fromHour) keys.pop();
        keys.push(MeterKey(key, fromHour));
    }

    /// @dev The machine that was booked last, but never a site's first, so that the run goes on. Often it is
    /// called off.
    function retire(uint256 seed) external step(seed) {
        uint256 machine = deals[dealCount].machine;
        if (machine % 2 == 0 || retiresAt[machine] <= block.timestamp) return;
        uint256 lastHour = _hourOf(block.timestamp) + (_oneIn(2) ? _roll(2) * 1 hours : 1000 days);
        registry.retireMachine(_machineId(machine), uint40(lastHour));
        retiresAt[machine] = lastHour + 1 hours;
    }

    function vouch(uint256 seed) external step(seed) {
        uint256 site = _roll(2);
        _vouch(site, _oneIn(3) ? GOVERNANCE : _mostly(operators[site]));
    }

    function disown(uint256 seed) external step(seed) {
        uint256 site = _oneIn(4) ? HONEST : CHEAT;
        (uint256 who, address key) = (_mostly(operators[site]), siteKeys[site]);
        bool done = _try(who, address(admissions), abi.encodeCall(admissions.disown, (_siteId(site), key)));
        require(done == (stakes[who].disownedAt[key] == NEVER), "M10: disown");
        if (!done) return;
        stakes[who].disownedAt[key] = block.timestamp;
        // Whoever has the key goes on posting.
        _warp(block.timestamp + _roll(2 hours));
        _catchUp(site);
    }

    function _rotate(uint256 site) internal {
        _listKey(site);
        ownKeys[site] = siteKeys[site];
    }

    function _listKey(uint256 site) internal {
        registry.nameKey(_siteId(site), siteKeys[site] = address(uint160(0x10000 + _keyCount++)));
        VM.prank(siteKeys[site]);
        registry.acceptKey(_siteId(site));
    }

    /// @dev `who` vouches in the operator's name, now and then for a listing that has changed since.
    function _vouch(uint256 site, uint256 who) internal {
        (uint256 provider, uint64 stale) = (operators[site], _oneIn(8) ? 1 : 0);
        bytes memory data = abi.encodeCall(
            admissions.vouch, (_siteId(site), accounts[provider], ownKeys[site], _revision(site) - stale)
        );
        bool done = _try(who, address(admissions), data);
        require(done == (who == provider && stale == 0), "M11: vouch");
        if (done) _takeVouch(provider);
    }
}
