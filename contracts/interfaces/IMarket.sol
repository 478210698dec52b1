// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IBonds} from "./IBonds.sol";

/// @title Sledger's market: one vault, one bond for each site and provider, and one table of GPUs
/// @notice It knows who holds which GPU and what is locked for that. What can be booked is decided by `IAdmissions`,
/// what is owed by the two billing rules, `ILeases` and `IRentals`, and what is slashed by `IChallenges`. Nobody
/// owns any of the five.
/// @dev A set of a machine's GPUs is a mask, in which bit n is the GPU at position n in the machine's samples.
/// A rate is in base units for one GPU and one hour. Bookings and offers are numbered from 1.
interface IMarket is IBonds {
    /// @notice What was fixed at deployment.
    /// @param treasury Gets the fees, and what is slashed and not a reward.
    /// @param coolDown Seconds for which a bond that leaves can be slashed. More than seven days.
    /// @param slashBps How much of a bond one slash costs.
    /// @param rewardBps How much of that the challenger gets.
    /// @param maxStepBps How far a rate can move in an hour.
    struct Terms {
        address treasury;
        uint32 coolDown;
        uint16 slashBps;
        uint16 rewardBps;
        uint16 maxStepBps;
    }

    /// @notice How a provider lets one class of GPU.
    /// @param capacity How many GPUs of the class it pledges. Zero stops new bookings.
    /// @param floor The lowest rate. At least 1,000.
    /// @param ceiling The highest. If it equals the floor, the rate is fixed.
    /// @param targetPercent The utilisation, from 1 to 99, at which the rate rests.
    /// @param maxEpochs The longest rental, in hours. Zero allows only leases.
    /// @param dayDiscountBps Off a rental of a day or more.
    /// @param weekDiscountBps Off a rental of a week or more, in place of the other. From that, up to 90%.
    struct Policy {
        uint32 capacity;
        uint64 floor;
        uint64 ceiling;
        uint8 targetPercent;
        uint16 maxEpochs;
        uint16 dayDiscountBps;
        uint16 weekDiscountBps;
    }

    /// @param rate The rate at `updatedAt`.
    /// @param signal Smoothed utilisation, in which 10^18 is all of the capacity.
    /// @param inUse How many GPUs of the class are in the table.
    /// @param updatedAt When these figures were worked out.
    /// @param gpuSeconds The use so far in the hour of `updatedAt`.
    struct Price {
        uint64 rate;
        uint64 signal;
        uint32 inUse;
        uint40 updatedAt;
        uint48 gpuSeconds;
    }

    /// @notice A class is the machines of one site that the Registry lists with one model.
    struct Offer {
        bytes32 site;
        address provider;
        string model;
        Policy policy;
        Price price;
    }

    /// @param renter Whose money is locked.
    /// @param start When billing starts. Zero for a lease that is not ready.
    /// @param end When its GPUs are free again. Ending it brings this forward, even to before `start`.
    /// @param isOpen Whether its rule has yet to finish with it.
    /// @param shed Whether it lost its cover in a slash.
    /// @param site The machine's site.
    /// @param machineId The machine.
    /// @param rule The Leases or the Rentals.
    /// @param gpus Its GPUs.
    /// @param offerId Its class.
    /// @param rate The rate of its first term, after any discount.
    /// @param locked What is neither paid nor released yet.
    /// @param older The booking that the bond covered before it, or zero.
    /// @param newer The one after it, or zero.
    struct Booking {
        address renter;
        uint40 start;
        uint40 end;
        bool isOpen;
        bool shed;
        bytes32 site;
        bytes32 machineId;
        address rule;
        uint64 gpus;
        uint32 offerId;
        uint64 rate;
        uint64 locked;
        uint64 older;
        uint64 newer;
    }

    /// @notice What a rule asks for. The fields are those of `Booking`.
    struct Request {
        address renter;
        bytes32 machineId;
        uint64 gpus;
        uint64 rate;
        uint64 locked;
        uint40 start;
        uint40 end;
    }

    /// @notice The terms on which a machine can be booked.
    /// @param site Its site.
    /// @param provider The site's operator.
    /// @param offerId Its offer.
    /// @param gpuCount How many GPUs it has.
    /// @param meter Its meter key.
    /// @param keyIndex Where the Registry lists that among its keys.
    /// @param revision Its site's revision in the Registry.
    struct Admission {
        bytes32 site;
        address provider;
        uint256 offerId;
        uint256 gpuCount;
        address meter;
        uint256 keyIndex;
        uint256 revision;
    }

    /// @notice What a rule needs of a `Booking`, which is cheaper to read. Whole words spare it their checks.
    /// @dev `rule` is zero unless it is open. `inTable` is whether it has yet to give up its GPUs.
    struct Standing {
        uint256 id;
        address rule;
        address renter;
        uint256 start;
        uint256 end;
        bool inTable;
        uint256 gpuCount;
        uint256 offerId;
        uint256 rate;
        uint256 locked;
    }

    /// @notice Who stands behind a booking. `meter` signs its tallies, and `evictedAt` is its bond's `until`.
    struct Backing {
        bytes32 machineId;
        address meter;
        uint256 keyIndex;
        bytes32 site;
        address provider;
        uint256 evictedAt;
    }

    /// @notice What a rule has decided about a booking.
    /// @param end Its end, if that is sooner than before.
    /// @param paid What goes to the provider.
    /// @param fee What goes to the treasury.
    /// @param kept What stays locked. The rest goes back to the renter.
    /// @param penalty What the bond owes the renter.
    /// @param closes Whether the rule has finished with it. `kept` is then zero.
    struct Update {
        uint256 end;
        uint256 paid;
        uint256 fee;
        uint256 kept;
        uint256 penalty;
        bool closes;
    }

    /// @notice One GPU's row in the table. `ref` holds it in each minute from `start`, up to `end`.
    /// @dev `ref` is the holder in samples and tallies, and the `tenantRef` in records. All three are zero if it is free,
    /// or if its lease is not ready. A booking that has ended is shown until it is vacated.
    struct Holder {
        bytes32 ref;
        uint40 start;
        uint40 end;
    }

    /// @notice The provider pledged a class, or changed how it lets it.
    event OfferSet(bytes32 indexed site, uint256 indexed offerId, string model, uint256 rate, Policy policy);
    /// @notice `rule` booked GPUs for a renter. `ref` names the booking in samples and records.
    event Booked(bytes32 indexed site, uint256 indexed id, address rule, bytes32 ref, Request request);
    /// @notice The booking has new times.
    event Rescheduled(bytes32 indexed site, uint256 indexed id, uint40 start, uint40 end);
    /// @notice The booking's GPUs left the table.
    event Vacated(bytes32 indexed site, uint256 indexed id);
    /// @notice The booking lost its cover, and is over.
    event Shed(bytes32 indexed site, uint256 indexed id);
    /// @notice This much of what was locked went to the provider, the treasury and the renter.
    event Unlocked(bytes32 indexed site, uint256 indexed id, uint256 paid, uint256 fee, uint256 released);
    /// @notice The bond paid the booking's renter this much.
    event Penalised(bytes32 indexed site, uint256 indexed id, uint256 amount);

    /// @notice A contract given at deployment belongs to another market or Ledger.
    error WrongWiring(address part);
    /// @notice Only the market's own contracts may do this.
    error NotMarketContract(address caller);
    /// @notice A figure of the policy is out of its range, or the notice or the URL is too long.
    error InvalidPolicy();
    /// @notice The site's operator has not bonded, or has not pledged the machine's class.
    error NotOffered(bytes32 machineId);
    /// @notice The mask is empty, or names a GPU that is taken or that the machine does not have.
    error GpusNotFree(bytes32 machineId, uint256 freeGpus, uint256 wantedGpus);
    /// @notice The provider has pledged too few GPUs of the class.
    error CapacityReached(bytes32 machineId, uint256 freeSlots);
    /// @notice There is no such booking, or it is closed or of the other rule.
    error NotOpen(uint256 id);

    /// @notice Pledges a class, or changes its policy. Bookings keep their rates. The provider only.
    /// @param site The site.
    /// @param model The model exactly as the Registry spells it.
    /// @param rate Where the rate starts. Zero keeps the present one. It is held within the policy's bounds.
    /// @param policy How the class is let.
    /// @param noticeHours How long a rental runs on after its renter cancels. At most 72.
    /// @param nodeUrl Where renters get quotes and shells, in at most 200 bytes, or nothing. It is not checked.
    function setOffer(
        bytes32 site,
        string calldata model,
        uint64 rate,
        Policy calldata policy,
        uint8 noticeHours,
        string calldata nodeUrl
    ) external returns (uint32 offerId);

    /// @notice Sheds up to 16 bookings, newest first, while the bond is below what is reserved. Anyone may.
    /// @dev A slash does this once by itself. What a shed booking has served can still be proved and paid.
    function shed(bytes32 site, address provider) external;

    /// @notice Takes the GPUs, locks the renter's money and reserves as much of the bond. The rules only.
    function open(Request calldata request, Admission calldata admission) external returns (uint256 id);

    /// @notice Starts a booking that has no start, if `caller` speaks for its offer. Its rule only.
    function begin(uint256 id, address caller, uint256 duration) external;

    /// @notice Puts off a booking's end, and locks and reserves `added` more. Its rule only.
    /// @dev It becomes the first to be shed.
    function extend(uint256 id, uint256 end, uint256 added) external;

    /// @notice Moves a booking's money, and frees its GPUs if it has ended. Its rule only.
    /// @return penalty What the bond paid, which is less than was asked only if a slash has left it short.
    function update(uint256 id, Update calldata change) external returns (uint256 penalty);

    /// @notice Slashes a provider's bond. The Challenges only.
    function slash(bytes32 site, address provider, address challenger) external;

    /// @notice The operator's offer for a machine of this site and model. Reverts with the reason if there is none.
    function offerFor(bytes32 machineId, bytes32 site, address operator, string calldata model)
        external
        view
        returns (uint32 offerId);

    /// @notice The offer under which a machine can be booked now. Reverts with the reason if there is none.
    /// @param machineId The machine.
    /// @param until When the booking would end.
    /// @return offerId The offer.
    /// @return freeGpus Which of the machine's GPUs are free.
    /// @return freeSlots How many of those the class has capacity for.
    function availability(bytes32 machineId, uint40 until)
        external
        view
        returns (uint32 offerId, uint64 freeGpus, uint32 freeSlots);

    /// @notice Who holds each of a machine's GPUs. This is what its meter reads.
    /// @return time The time of the block that was read.
    /// @return holders One for each GPU.
    function holdersOf(bytes32 machineId) external view returns (uint256 time, Holder[] memory holders);

    /// @notice The first rate of the booking that each ref names, or zero where it names none.
    function ratesOf(bytes32[] calldata refs) external view returns (uint64[] memory);

    /// @notice The booking that `ref` names, or zero.
    function idOf(bytes32 ref) external view returns (uint256);

    /// @notice Whether `account` is the offer's provider or that provider's agent.
    function speaksFor(uint32 offerId, address account) external view returns (bool);

    /// @notice An offer, with its price as of now. Every field but `updatedAt` is zero if there is none.
    function getOffer(uint32 offerId) external view returns (Offer memory);

    /// @notice An offer's model.
    function modelOf(uint32 offerId) external view returns (string memory);

    /// @notice An offer's notice, and the URL of its node.
    function detailsOf(uint32 offerId) external view returns (uint8 noticeHours, string memory nodeUrl);

    /// @notice How a booking stands.
    function standingOf(uint256 id) external view returns (Standing memory);

    /// @notice A booking's machine, meter key and provider.
    function backingOf(uint256 id) external view returns (Backing memory);

    /// @notice A booking. Every field is zero if there is none.
    function getBooking(uint256 id) external view returns (Booking memory);

    /// @notice Several bookings, in one call.
    function getBookings(uint256[] calldata ids) external view returns (Booking[] memory);

    /// @notice How many offers there are.
    function offerCount() external view returns (uint32);

    /// @notice How many bookings there have been.
    function bookingCount() external view returns (uint64);

    /// @notice What was fixed at deployment.
    function terms() external view returns (Terms memory);

    /// @notice The contracts that it works with.
    function parts()
        external
        view
        returns (address settlement, address leases, address rentals, address challenges);
}
