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
    struct Target {
        address addr;
        bytes4[] selectors;
    }

    bytes4[] private _actions;

    function setUp() external {
        _deployAll();
        for (uint256 who; who < HOLDERS; ++who) {
            VM.prank(accounts[who]);
            dollar.approve(address(market), type(uint256).max);
            if (who < TREASURY) _deposit(who, 200e6);
        }
        for (uint256 site; site < 2; ++site) {
            _rotate(site);
            _addBond(site, operators[site], 1e6);
            _setOffer(site, operators[site]);
        }

        _weigh(this.wait.selector, 10);
        _weigh(this.prove.selector, 10);
        _weigh(this.openLease.selector, 5);
        _weigh(this.bookRental.selector, 4);
        _weigh(this.settle.selector, 4);
        _weigh(this.post.selector, 3);
        _weigh(this.challengeCheat.selector, 3);
        _weigh(this.challengeHonest.selector, 2);
        _weigh(this.reportReady.selector, 2);
        _weigh(this.endLease.selector, 2);
        _weigh(this.changeKey.selector, 2);
        _weigh(this.exitOne.selector, 2);
        bytes4[13] memory rest = [
            this.deposit.selector,
            this.withdraw.selector,
            this.upsetToken.selector,
            this.addBond.selector,
            this.unbond.selector,
            this.collectBond.selector,
            this.setAgent.selector,
            this.replaceOperator.selector,
            this.evictBond.selector,
            this.setOffer.selector,
            this.vacate.selector,
            this.shed.selector,
            this.poseAsRule.selector
        ];
        for (uint256 i; i < rest.length; ++i) {
            _weigh(rest[i], 1);
        }
    }

    function targetContracts() external view returns (address[] memory targets) {
        targets = new address[](1);
        targets[0] = address(this);
    }

    function targetSelectors() external view returns (Target[] memory targets) {
        targets = new Target[](1);
        targets[0] = Target(address(this), _actions);
    }

    /// @dev One function, because Forge would run every sequence again for each. An action takes only a
    /// seed, so Forge's dictionary of values would cost time and find nothing.
    /// forge-config: default.invariant.runs = 48
    /// forge-config: default.invariant.depth = 200
    /// forge-config: default.invariant.dictionary-weight = 0
    /// forge-config: default.invariant.include-storage = false
    /// forge-config: default.invariant.include-push-bytes = false
    /// forge-config: long.invariant.runs = 5000
    function invariant_M1_to_M10_theMarketMatchesItsModel() external view {
        uint256[] memory ids = openIds;
        IMarket.Booking[] memory bookings = market.getBookings(ids);
        uint256[HOLDERS] memory locked;
        _checkBookings(ids, bookings, locked);
        _checkBond(HONEST, ids, bookings, locked);
        _checkBond(CHEAT, ids, bookings, locked);
        _checkBalances(locked);
        _checkTable(ids, bookings);
        _checkRates();
    }

    function afterInvariant() external {
        for (uint256 who; who < HOLDERS; ++who) {
            _rehearse(who);
        }
        _tally();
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
        uint256 site,
        uint256[] memory ids,
        IMarket.Booking[] memory bookings,
        uint256[HOLDERS] memory locked
    ) private view {
        bytes32 siteId = _siteId(site);
        IBonds.Bond memory bond = market.getBond(siteId);
        (uint256 reserved, uint256 older) = (0, 0);
        for (uint256 i; i < ids.length; ++i) {
            IMarket.Booking memory booking = bookings[i];
            if (booking.site != siteId || booking.shed) continue;
            require(booking.older == older, "M8: covered bookings are out of order");
            (reserved, older) = (reserved + booking.locked, ids[i]);
        }
        require(bond.newestBooking == older, "M8: the newest covered booking is another");
        require(bond.reserved == reserved, "M8: reserved is not what covered bookings lock");
        Stake storage stake = stakes[site];
        if (bond.amount != stake.amount || bond.leaving != stake.leaving) {
            revert(site == HONEST ? "M6: the honest bond changed" : "M9: the cheat's bond has the wrong sum");
        }
        locked[stake.provider] += bond.amount + bond.leaving;
    }

    function _checkBalances(uint256[HOLDERS] memory locked) private view {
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
            if (bookings[i].end <= block.timestamp || bookings[i].start == 0) continue;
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
            bytes32 ref = holders[gpu].end > block.timestamp ? holders[gpu].ref : bytes32(0);
            require(ref == refs[machine][gpu], "M3: the table shows the wrong holder");
        }
    }

    function _checkRates() private view {
        for (uint256 site; site < 2; ++site) {
            Listing storage listing = listings[site];
            uint256 rate = _rateOf(listing.offerId);
            require(listing.floor <= rate && rate <= listing.ceiling, "M7: a rate is out of bounds");
            require(rate == listing.rate, "M7: a rate moved within an hour");
        }
    }

    /// @dev Forge draws evenly from the list, so an action is listed as often as it should be drawn.
    function _weigh(bytes4 action, uint256 weight) private {
        for (uint256 i; i < weight; ++i) {
            _actions.push(action);
        }
    }
}
