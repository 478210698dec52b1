// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

// Within these four limits, no total of an hour overflows its field in `ILedger.Summary`.
uint256 constant MAX_GPUS = 64;
uint256 constant MAX_MACHINES = 1_000_000;
uint256 constant MAX_RATE = 1e10;
uint256 constant MAX_WATTS = 100_000;

// How far back a revocation reaches, and so how long a posted hour takes to become final.
uint256 constant FINALITY = 7 days;

// A post later than this after the hour's end reads as late.
uint256 constant POSTING_WINDOW = 10 minutes;

// How long after an hour's end the market takes its record as evidence.
uint256 constant EVIDENCE_WINDOW = 24 hours;

// The whole, in hundredths of a percent.
uint256 constant BPS = 10_000;
