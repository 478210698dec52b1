// SPDX-License-Identifier: MIT
pragma solidity 0.8.39;

import {IAdmissions} from "../../contracts/interfaces/IAdmissions.sol";
import {ILeases} from "../../contracts/interfaces/ILeases.sol";
import {IMarket} from "../../contracts/interfaces/IMarket.sol";
import {IRegistry} from "../../contracts/interfaces/IRegistry.sol";
import {Leases} from "../../contracts/market/Leases.sol";
import {Proof, VM} from "./Proof.sol";

/// @dev The real Leases, entered just after the check of a tally's signature.
contract LeasesSubject is Leases {
    constructor(uint16 feeBps) Leases(IAdmissions(msg.sender), Terms(1, 1, 1, 1, feeBps)) {}

    function judge(IMarket.Standing memory booking, uint256 hour, uint256[] calldata gpuMinutes) external {
        IMarket.Backing memory backing;
        _judge(booking, backing, hour, gpuMinutes);
    }

    function ref(uint256 id) external view returns (bytes32) {
        return _ref(id);
    }
}

/// @dev This contract stands in for all the others. The lease has 63 GPUs for three whole hours, so that the
/// money is symbolic and the loops are not.
contract SettleProofs is Proof {
    uint256 private constant ID = 1;
    uint256 private constant GPUS = 63;
    uint256 private constant START = 30 days;
    uint256 private constant LEASES_SLOT = 4;

    IMarket.Update private _update;

    /// @dev The first hour confirmed `earlier` seconds. The second gets its tally, and the third is undecided.
    function check_C4_claimStaysWithinWhatIsLocked(
        uint16 earlier,
        uint16 gpuMinutes,
        uint64 rate,
        uint16 feeBps
    ) external proof {
        // The masks keep an hour, `MAX_RATE` and `BPS`, and show the solver that the amounts fit 64 bits.
        (earlier, rate, feeBps) = (earlier % 2 ** 12, rate % 2 ** 34, feeBps % 2 ** 14);
        VM.assume(earlier <= 3600);
        VM.assume(rate != 0);
        VM.assume(feeBps <= 10_000);
        VM.warp(START + 2 hours);
        LeasesSubject leases = new LeasesSubject(feeBps);
        bytes memory progress = abi.encodePacked(
            uint64(0),
            uint64(uint256(earlier) * rate),
            uint32(1),
            uint24(0),
            uint24(3 hours),
            ILeases.State.Waiting,
            uint32(ID)
        );
        VM.store(address(leases), keccak256(abi.encode(leases.ref(ID), LEASES_SLOT)), bytes32(progress) >> 8);
        IMarket.Standing memory booking;
        (booking.id, booking.start, booking.end) = (ID, START, START + 3 hours);
        (booking.gpuCount, booking.rate) = (GPUS, rate);
        uint256[] memory tally = new uint256[](1);
        tally[0] = gpuMinutes;

        (bool ok,) = address(leases).call(abi.encodeCall(leases.judge, (booking, START + 1 hours, tally)));
        assert(ok);

        uint256 confirmed = gpuMinutes >= 60 * GPUS ? 3600 : gpuMinutes / GPUS * 60;
        (uint256 before, uint256 charged) = (_cost(earlier, rate), _cost(earlier + confirmed, rate));
        uint256 escrow = _cost(3 hours, rate);
        assert(before + _update.paid + _update.fee == charged);
        assert(before * feeBps / 10_000 + _update.fee == charged * feeBps / 10_000);
        assert(charged + _update.kept + _cost(2 hours - earlier - confirmed, rate) == escrow);
        uint256 locked = escrow - before - _cost(1 hours - earlier, rate);
        assert(_update.paid + _update.fee + _update.kept <= locked);
    }

    function update(uint256, IMarket.Update calldata change) external returns (uint256) {
        _update = change;
        return 0;
    }

    function market() external view returns (address) {
        return address(this);
    }

    function ledger() external view returns (address) {
        return address(this);
    }

    function registry() external view returns (address) {
        return address(this);
    }

    // solhint-disable-next-line no-empty-blocks
    function getSite(bytes32) external pure returns (IRegistry.Site memory site) {}

    function _cost(uint256 time, uint256 rate) private pure returns (uint256) {
        return time * rate * GPUS / 3600;
    }
}
