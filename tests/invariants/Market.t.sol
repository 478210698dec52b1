// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IBonds} from "../../contracts/interfaces/IBonds.sol";
import {IMarket} from "../../contracts/interfaces/IMarket.sol";
import {IVault} from "../../contracts/interfaces/IVault.sol";
import {MarketExits} from "./MarketExits.sol";
import {MarketReach} from "./MarketReach.sol";
import {VM} from "./Vm.sol";

/// @dev The numbers are those of SECURITY.md. What holds of a state is checked here. What holds of a
/// call is checked where the call is made.
contract MarketInvariants is MarketExits, MarketReach {
    function setUp() external {
        _deployAll();
        for (uint256 who; who < HOLDERS; ++who) {
            VM.prank(accounts[who]);
            dollar.approve(address(market), type(uint256).max);
            if (who < TREASURY) _deposit(who, 200e6);
        }
        for (uint256 machine; machine < 4; ++machine) {
            meters[machine].push(MeterKey(FIRST_METER + machine, FIRST_HOUR));
        }
        for (uint256 site; site < 2; ++site) {
            _rotate(site);
            _addBond(site, operators[site], 1e6);
            _setOffer(site, operators[site]);
            _setAgent(site, operators[site], NOBODY - 1 - site);
        }

        _weigh(this.wait.selector, 12);
        _weigh(this.claim.selector, 9);
        _weigh(this.openLease.selector, 4);
        _weigh(this.bookRental.selector, 5);
        _weigh(this.extend.selector, 4);
        _weigh(this.cancel.selector, 3);
        _weigh(this.settle.selector, 3);
        _weigh(this.challenge.selector, 4);
        _weigh(this.end.selector, 2);
        _weigh(this.forge.selector, 2);
        _weigh(this.post.selector, 2);
        _weigh(this.retire.selector, 2);
        bytes4[18] memory rest = [
            this.deposit.selector,
            this.withdraw.selector,
            this.upsetToken.selector,
            this.addBond.selector,
            this.unbond.selector,
            this.collectBond.selector,
            this.setAgent.selector,
            this.replaceOperator.selector,
            this.setOffer.selector,
            this.changeKey.selector,
            this.takeOver.selector,
            this.changeMeter.selector,
            this.vouch.selector,
            this.disown.selector,
            this.reportReady.selector,
            this.shed.selector,
            this.poseAsRule.selector,
            this.exitOne.selector
        ];
        for (uint256 i; i < rest.length; ++i) {
            _weigh(rest[i], 1);
        }
    }

    /// @dev One function, because Forge would run every sequence again for each. An action takes only a
    /// seed, so Forge's dictionary of values would cost time and find nothing.
    /// forge-config: default.invariant.runs = 48
    /// forge-config: default.invariant.depth = 200
    /// forge-config: default.invariant.dictionary-weight = 0
    /// forge-config: default.invariant.include-storage = false
    /// forge-config: default.invariant.include-push-bytes = false
    /// forge-config: long.invariant.runs = 5000
    function invariant_M1_to_M14_theMarketMatchesItsModel() external view {
        uint256[] memory ids = openIds;
        IMarket.Booking[] memory bookings = market.getBookings(ids);
        uint256[HOLDERS] memory locked;
        _checkBookings(ids, bookings, locked);
        for (uint256 provider = 2; provider < TREASURY; ++provider) {
            _checkBond(provider, ids, bookings, locked);
        }
        _checkBalances(locked);
        _checkTable(ids, bookings);
        _checkRates();
    }

    function afterInvariant() external {
        for (uint256 who; who < HOLDERS; ++who) {
            _rehearse(who);
        }
        _countReach();
    }

    function _checkBookings(
        uint256[] memory ids,
        IMarket.Booking[] memory bookings,
        uint256[HOLDERS] memory locked
    ) private view {
        for (uint256 i; i < ids.length; ++i) {
            (Deal storage deal, IMarket.Booking memory booking) = (deals[ids[i]], bookings[i]);
            require(booking.shed == deal.shed, "M8: the wrong booking was shed");
            require(booking.isOpen && booking.locked == deal.locked, "M2: a booking locks the wrong sum");
            require(
                booking.start == deal.start && booking.end == deal.end, "M3: a booking has the wrong times"
            );
            locked[deal.renter] += booking.locked;
        }
    }

    function _checkBond(
        uint256 provider,
        uint256[] memory ids,
        IMarket.Booking[] memory bookings,
        uint256[HOLDERS] memory locked
    ) private view {
        Stake storage stake = stakes[provider];
        if (stake.since == 0) return;
        IBonds.Bond memory bond = market.bondOf(_siteId(_siteOf(provider)), accounts[provider]);
        (uint256 reserved, uint256 older) = (0, 0);
        for (uint256 i; i < ids.length; ++i) {
            IMarket.Booking memory booking = bookings[i];
            if (deals[ids[i]].provider != provider || booking.shed) continue;
            require(booking.older == older, "M8: covered bookings are out of order");
            (reserved, older) = (reserved + booking.locked, ids[i]);
        }
        require(bond.newestBooking == older, "M8: the newest covered booking is another");
        require(bond.reserved == reserved, "M8: reserved is not what covered bookings lock");
        require(bond.amount == stake.amount && bond.leaving == stake.leaving, "M9: a bond has the wrong sum");
        require(bond.until == stake.until, "M10: a bond has the wrong time of eviction");
        locked[provider] += bond.amount + bond.leaving;
    }

    function _checkBalances(uint256[HOLDERS] memory locked) private view {
        require(_free(GOVERNANCE) + dollar.balanceOf(address(this)) == 0, "M11: governance got money");
        uint256 claims;
        for (uint256 who; who < HOLDERS; ++who) {
            IVault.Balance memory balance = market.getBalance(accounts[who]);
            uint256 total = uint256(balance.free) + balance.locked;
            require(balance.locked == locked[who], "M1: locked is not the bookings plus the bonds");
            require(total == worth[who], "M2: an account paid or got the wrong sum");
            claims += total;
        }
        require(dollar.balanceOf(address(market)) == claims, "M1: the token balance is not what is owed");
    }

    /// @dev The meters must see each running booking on its own GPUs, and nobody running on any other.
    function _checkTable(uint256[] memory ids, IMarket.Booking[] memory bookings) private view {
        bytes32[GPUS][4] memory refs;
        for (uint256 i; i < ids.length; ++i) {
            if (bookings[i].start == 0 || _hasEnded(deals[ids[i]])) continue;
            (bytes32[GPUS] memory row, bytes32 ref) = (refs[deals[ids[i]].machine], _ref(ids[i]));
            for (uint256 gpu; gpu < GPUS; ++gpu) {
                if (bookings[i].gpus >> gpu & 1 == 0) continue;
                require(row[gpu] == 0, "M3: a GPU has two holders");
                row[gpu] = ref;
            }
        }
        // Reading a machine's rows is slow, so the machines take turns.
        uint256 machine = reached["calls"] % 4;
        (, IMarket.Holder[] memory holders) = market.holdersOf(_machineId(machine));
        for (uint256 gpu; gpu < GPUS; ++gpu) {
            bytes32 ref = holders[gpu].ref;
            if (ref != refs[machine][gpu] && holders[gpu].end <= block.timestamp) ref = 0;
            // An ending that came from governance shows only once the booking is settled.
            if (ref != refs[machine][gpu] && _hasEnded(deals[market.idOf(ref)])) ref = 0;
            require(ref == refs[machine][gpu], "M3: the table shows the wrong holder");
        }
    }

    function _checkRates() private view {
        for (uint256 site; site < 2; ++site) {
            Listing storage listing = listings[operators[site]];
            uint256 rate = _rateOf(listing.offerId);
            require(listing.floor <= rate && rate <= listing.ceiling, "M7: a rate is out of bounds");
            require(rate == listing.rate, "M7: a rate moved within an hour");
        }
    }

    /// @dev Forge draws evenly from the list, so an action is listed as often as it should be drawn.
}
