/** The files of docs/reference/formats.md. Times become Unix seconds, amounts bigints, and hex lower case. */

import * as v from "valibot";
import { type Address, getAddress, type Hex, isAddress } from "viem";
import { SledgerError } from "./report.js";

/** A file that is not of its format. `message` names the field. */
export class ShapeError extends SledgerError {}

// One action for each, since a month's samples hold two million numbers.
const upTo = (most: number) =>
  v.custom<number>((it) => Number.isInteger(it) && (it as number) >= 0 && (it as number) <= most);
const hexOf = (pattern: RegExp) =>
  v.pipe(
    v.string(),
    v.regex(pattern),
    v.transform((text) => text.toLowerCase() as Hex),
  );
/** Not `v.record`, which would drop a machine that is called "constructor". */
const mapOf = <K extends v.GenericSchema<string, unknown>, V extends v.GenericSchema>(key: K, value: V) =>
  v.pipe(
    v.custom<object>((it) => typeof it === "object" && it !== null && !Array.isArray(it)),
    v.transform((it) => new Map(Object.entries(it))),
    v.map(key, value),
  );

const one = v.literal(1);
const uint8 = upTo(255);
const uint32 = upTo(2 ** 32 - 1);
const whole = upTo(Number.MAX_SAFE_INTEGER);
const hash = hexOf(/^0x[0-9a-f]{64}$/i);
const bytes = hexOf(/^0x([0-9a-f]{2})*$/i);
const id = v.pipe(v.string(), v.regex(/^[A-Za-z0-9][A-Za-z0-9._-]{0,31}$/));
const amount = v.pipe(
  v.string(),
  v.regex(/^(0|[1-9][0-9]{0,19})$/),
  v.toBigint(),
  v.maxValue(2n ** 64n - 1n),
);
const address = v.pipe(
  v.string(),
  v.check((text) => isAddress(text) || /^0x[0-9A-F]{40}$/.test(text)),
  v.transform((text): Address => getAddress(text.toLowerCase())),
);
const time = v.pipe(
  v.string(),
  v.regex(/^\d{4}-\d\d-\d\d[T ]([01]\d|2[0-3]):\d\d(:\d\d(\.0+)?)?(Z|[+-]\d\d:\d\d)$/i),
  // Date.parse takes 30 February.
  v.check((text) => new Date(text.slice(0, 10)).getUTCDate() === Number(text.slice(8, 10))),
  v.transform((text) => Date.parse(text.toUpperCase()) / 1000),
  upTo(253_402_300_799),
);

const signed = {
  version: uint8,
  machineId: id,
  site: id,
  hourStart: time,
  samples: uint8,
  gpuSeconds: uint32,
  energyWh: uint32,
  rateUsdcPerGpuHour: amount,
  grossUsdc: amount,
  tenantRef: hash,
  prevHash: hash,
  custodian: address,
  signature: bytes,
};
const reason = v.pipe(
  v.string(),
  v.check((text) => text !== "" && [...text].length <= 200),
);
export const recordFile = v.strictObject(signed);
/** A supplement, or with a `reason` a correction. */
export const batchedFile = v.strictObject({ ...signed, reason: v.optional(reason), batch: uint32 });
export type SignedRecord = v.InferOutput<typeof recordFile> & { reason?: string | undefined; batch?: number };

const line = v.strictObject({ tenantRef: hash, gpuSeconds: uint32, rateUsdcPerGpuHour: amount });
const place = { index: uint32, proof: v.pipe(v.array(hash), v.maxLength(64)) };
const original = v.strictObject({ record: recordFile, ...place });
export const proofFile = v.strictObject({ ...place, leases: v.array(line) });
export const supplementProofFile = v.strictObject({ ...proofFile.entries, original });
export type Line = v.InferOutput<typeof line>;
export type Original = v.InferOutput<typeof original>;
export type ProofFile = v.InferOutput<typeof proofFile> & { original?: Original };

export const POWER_SOURCES = ["pdu", "bmc"] as const;
export const HEALTHS = ["ok", "warning", "fault", "missing"] as const;
const sample = v.strictObject({
  minute: upTo(59),
  watts: v.nullable(upTo(100_000)),
  powerSource: v.nullable(v.picklist(POWER_SOURCES)),
  intrusion: v.nullable(v.boolean()),
  holders: mapOf(hash, v.array(upTo(63))),
  gpus: v.array(
    v.strictTuple([
      v.nullable(upTo(100)),
      v.nullable(upTo(10_000)),
      v.nullable(upTo(150)),
      v.nullable(v.picklist(HEALTHS)),
      v.nullable(upTo(65_534)),
    ]),
  ),
});
export const tally = v.strictObject({
  machineId: id,
  holder: hash,
  firstHour: time,
  gpuMinutes: v.pipe(v.array(upTo(64 * 60)), v.minLength(1), v.maxLength(168)),
  signature: bytes,
});
export const samplesFile = v.strictObject({
  version: one,
  machineId: id,
  hourStart: time,
  ended: v.boolean(),
  signature: v.nullable(bytes),
  contracts: mapOf(hash, v.strictObject({ tenantRef: hash, rateUsdcPerGpuHour: amount })),
  samples: v.array(sample),
  tallies: v.optional(v.array(tally), []),
});
export const lateSamplesFile = v.strictObject({ ...samplesFile.entries, afterCount: uint8, afterHead: hash });
export type Sample = v.InferOutput<typeof sample>;
export type Tally = v.InferOutput<typeof tally>;
export type SamplesFile = v.InferOutput<typeof samplesFile> & { afterCount?: number; afterHead?: Hex };

const published = {
  version: one,
  chainId: whole,
  ledger: address,
  site: id,
  start: time,
  end: time,
  lastBatch: uint32,
};
export const billFile = v.strictObject({
  ...published,
  tenantRef: hash,
  lines: v.array(
    v.strictObject({
      machineId: id,
      rateUsdcPerGpuHour: amount,
      firstHour: time,
      lastHour: time,
      gpuSeconds: whole,
    }),
  ),
  trueUpUsdc: amount,
  taxUsdc: amount,
  parts: mapOf(id, amount),
});
export const invoiceFile = v.strictObject({
  version: v.optional(one),
  number: uint32,
  note: uint32,
  seller: v.string(),
  buyer: v.string(),
  issuedOn: time,
  dueOn: time,
  totalUsdc: amount,
  owedBeforeUsdc: v.optional(amount),
  creditBeforeUsdc: v.optional(amount),
  notesCarriedIn: v.array(
    v.strictObject({ invoice: uint32, note: uint32, beforeUsdc: amount, afterUsdc: amount }),
  ),
  terms: v.array(v.strictObject({ start: time, end: time, rateUsdcPerGpuHour: amount, minimumGpus: uint32 })),
  taxPartsPerMillion: upTo(1_000_000),
  payment: v.strictObject({ token: address, deposit: address, refundTo: address }),
  bill: billFile,
  before: v.nullable(billFile),
});
export type Bill = v.InferOutput<typeof billFile>;
export type Invoice = v.InferOutput<typeof invoiceFile>;

const earnings = v.strictObject({
  machineId: id,
  hours: uint32,
  gpuSeconds: whole,
  energyWh: whole,
  earnedUsdc: amount,
  share: v.nullable(uint32),
});
const statedPeriod = v.strictObject({ ...published, machines: v.pipe(v.array(earnings), v.minLength(1)) });
export const statementFile = v.strictObject({
  owner: v.nullable(address),
  periods: v.pipe(v.array(statedPeriod), v.minLength(1), v.maxLength(1000)),
});
export type Earnings = v.InferOutput<typeof earnings>;
export type StatedPeriod = v.InferOutput<typeof statedPeriod>;

export const quoteFile = v.strictObject({
  version: one,
  chainId: whole,
  leases: address,
  renter: address,
  machineId: id,
  gpus: v.pipe(v.array(upTo(63)), v.minLength(1)),
  image: v.pipe(v.string(), v.maxLength(1000)),
  rateUsdcPerGpuHour: amount,
  seconds: uint32,
  maxCostUsdc: amount,
  issuedAt: time,
  salt: hash,
  signature: bytes,
});
export type Quote = v.InferOutput<typeof quoteFile>;

export const deploymentFile = v.object({
  version: v.optional(one),
  chainId: whole,
  block: whole,
  contracts: v.objectWithRest({ Registry: address, Ledger: address }, address),
  maxBlockAgeSeconds: v.optional(uint32, 180),
});
export type Deployment = v.InferOutput<typeof deploymentFile>;

/** A file's bytes, its text, or what `JSON.parse` made of it. */
export type Content = Uint8Array | string | object;

/** A file that a person saved may have a byte-order mark. */
export function textOf(content: Content): string {
  if (typeof content === "string") return content;
  if (!(content instanceof Uint8Array)) return JSON.stringify(content);
  const marked = { "255,254": "utf-16le", "254,255": "utf-16be" }[content.subarray(0, 2).join()];
  return new TextDecoder(marked).decode(content);
}

export function parse<S extends v.GenericSchema>(shape: S, content: Content): v.InferOutput<S> {
  const result = v.safeParse(shape, parseJson(textOf(content)), { abortEarly: true });
  if (result.success) return result.output;
  const path = v.getDotPath(result.issues[0]);
  throw new ShapeError(path ? `${path.slice(0, 200)} cannot be read` : "it is not JSON of the right shape");
}

/** Refuses a repeated key, which could show a reader one number and a program another, and any fraction. */
export function parseJson(text: string): unknown {
  let value: unknown;
  let rewritten: string;
  try {
    value = JSON.parse(text);
    rewritten = JSON.stringify(value);
  } catch {
    throw new ShapeError("it is not JSON");
  }
  const [given, kept] = [outsideStrings(text), outsideStrings(rewritten)];
  if (given.split(":").length !== kept.split(":").length)
    throw new ShapeError("a key appears twice in one object");
  if (/\d[.eE]/.test(given)) throw new ShapeError("it has a number that is not whole");
  return value;
}

function outsideStrings(json: string): string {
  return json.replace(/\\./g, "").replace(/"[^"]*"/g, "");
}
