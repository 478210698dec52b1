/** The checks of a record, a supplement or a correction, numbered as in docs/guides/verifying.md. */

import type { GenericSchema, InferOutput } from "valibot";
import type { Hex } from "viem";
import { readContract } from "viem/actions";
import { type Bundle, entryName, proofPath, recordPath, type Site, samplesPath } from "./bundles.js";
import { Fault, Known, type Said } from "./faults.js";
import { checkLink, checkTallies } from "./links.js";
import { type Check, check, claimOf, count, hourName, money, SledgerError, timeName } from "./report.js";
import {
  charge,
  checkRecord,
  checkRules,
  checkSigner,
  includes,
  isSameLine,
  kindOf,
  leafOf,
  linesMatch,
  type Machine,
  type Post,
  recordHash,
  signedFields,
  VERDICTS,
  type Verdict,
} from "./rules.js";
import { InvalidSamples, recompute } from "./samples.js";
import * as shapes from "./shapes.js";
import { orNothing } from "./sources.js";

const REFUSALS: Partial<Record<Verdict, string>> = {
  WrongVersion: "its version is not 1",
  PartialHour: "hourStart is not on a whole hour",
  TooManySamples: "it claims more than the 60 samples of an hour",
  PartialMinute: "its GPU-seconds are not whole minutes",
  RateAboveLimit: "its rate is above the limit of $10,000.00",
  EnergyAboveLimit: "its energy is more than a machine can draw in its samples",
  WrongGross: "its gross does not follow from its time and its rate",
  MachineNotListed: "the Registry does not list the machine at that site in that hour",
  AboveCeiling: "it bills more GPU time than the machine could give in its samples",
  MalformedSignature: "its signature is not one of 65 bytes, with a low s and a v of 27 or 28",
  WrongSigner: "the key that posted it did not sign this: a field was changed, or another key signed",
  BadProof: "the proof does not lead to the posted root: this file or its proof is not the one posted",
  NothingAdded: "a supplement needs a sample, and it adds none",
  WrongOriginal: "the record in its proof file is of another machine or hour, or its hash is not prevHash",
};
const refusal = (needs: Known, verdict: Verdict) => new Fault(needs, REFUSALS[verdict] ?? verdict, verdict);

// It stands in for a missing proof when the Ledger is asked.
const NOWHERE = { index: 2 ** 32 - 1, proof: [] };

/** An entry of a bundle, and what its checks have found. */
export class Entry {
  readonly hash: Hex;
  readonly kind;
  readonly checks: Check[] = [];
  readonly faults: Fault[] = [];
  /** The fault among the Ledger's own checks, after which most others are not made. */
  stop: Fault | undefined;
  proof: shapes.ProofFile | undefined;
  /** Set once the meter's signature is checked, and they give the record. */
  samples: (shapes.SamplesFile & { head: Hex }) | undefined;

  constructor(
    readonly site: Site,
    readonly bundle: Bundle,
    readonly record: shapes.SignedRecord,
    readonly machine: Machine | undefined,
    readonly known: Known = Known.nothing,
  ) {
    this.hash = recordHash(record, site.chain.domain);
    this.kind = kindOf(record);
  }

  static async read(site: Site, bundle: Bundle, name: string, known?: Known): Promise<Entry> {
    const record = await needed(
      site,
      bundle.isHour ? shapes.recordFile : shapes.batchedFile,
      bundle,
      recordPath(name),
    );
    return new Entry(site, bundle, record, await site.chain.machine(record.machineId), known);
  }

  /** Another of the machine's records. */
  other(bundle: Bundle, record: shapes.SignedRecord): Entry {
    return new Entry(this.site, bundle, record, this.machine);
  }

  async isInTree(): Promise<boolean> {
    const proof = await this.#loadProof().catch(orNothing);
    return Boolean(proof && this.bundle.post && includes(this.bundle.post.summary, leafOf(this.hash), proof));
  }

  /** With `asksLedger`, the Ledger must give the same verdict. */
  async run(asksLedger: boolean): Promise<this> {
    for (const [name, step] of this.#ledgersChecks()) {
      if (this.stop) this.checks.push(check(name, "skipped", "not reached"));
      else this.stop = await this.#make(name, step);
    }
    if (asksLedger && this.kind !== "Correction") await this.#compareWithLedger();
    if (!this.stop) {
      await this.#make("custodian", () => this.#custodian());
      await this.#make("leases", () => this.#leases());
      await this.#make("samples", () => this.checkSamples());
    }
    // Withholding a posted record's other files does not hide a broken link.
    const isInDoubt =
      this.stop?.needs !== Known.everything && this.checks.some((it) => it.status === "unknown");
    if (!this.stop || (isInDoubt && (await this.isInTree()))) await this.#make("link", () => checkLink(this));
    if (this.kind !== "Correction") await this.#make("tallies", () => checkTallies(this));
    return this;
  }

  async #make(name: string, step: () => Said | Promise<Said>): Promise<Fault | undefined> {
    try {
      const said = await step();
      if (said)
        this.checks.push(typeof said === "string" ? check(name, "passed", said) : check(name, ...said));
      return undefined;
    } catch (fault) {
      if (!(fault instanceof Fault)) throw fault;
      const known = this.known || ((await this.isInTree()) ? Known.fields : Known.nothing);
      const isLeftOut = name === "link" && fault.needs === Known.everything && !this.site.source;
      this.checks.push(
        check(name, known >= fault.needs ? "failed" : isLeftOut ? "skipped" : "unknown", fault.message),
      );
      this.faults.push(fault);
      return fault;
    }
  }

  /** 1 to 9. */
  *#ledgersChecks(): Generator<[string, () => Said | Promise<Said>]> {
    const { record, machine, hash } = this;
    const { post, isHour } = this.bundle;
    const ruling = checkRules(record, machine);
    const unless = (isWrong: boolean, needs: Known, verdict: Verdict, passed: string) => () => {
      if (isWrong) throw refusal(needs, verdict);
      return passed;
    };
    const breaksARule = !["Valid", "MachineNotListed", "AboveCeiling"].includes(ruling);
    yield ["rules", unless(breaksARule, Known.fields, ruling, "the rent is the GPU time times the rate")];
    // An RPC endpoint that lacks the post may also lack the latest enrolments and retirements.
    const isSettled =
      post || (machine && (machine.site !== record.site || machine.firstHour > record.hourStart));
    const listed = `listed at ${record.site} in this hour, with ${count(machine?.gpus ?? 0, "GPU")}`;
    yield [
      "machine",
      unless(ruling === "MachineNotListed", isSettled ? Known.fields : Known.everything, ruling, listed),
    ];
    yield [
      "ceiling",
      unless(ruling === "AboveCeiling", Known.fields, ruling, "its GPUs could give that much time"),
    ];
    if (this.kind === "Supplement") {
      yield [
        "adds",
        unless(!record.samples, Known.fields, "NothingAdded", `it adds ${count(record.samples, "sample")}`),
      ];
    }
    yield ["posted", () => posted(post, isHour)];
    yield [
      "signature",
      async () => {
        const verdict = await checkSigner(hash, record, post as Post);
        return unless(verdict !== "Valid", Known.file, verdict, `signed by ${post?.key}, which posted it`)();
      },
    ];
    yield [
      "proof",
      async () => {
        await this.#loadProof();
        return unless(!(await this.isInTree()), Known.beside, "BadProof", "it leads to the posted root")();
      },
    ];
    if (this.kind !== "Supplement") return;
    yield ["original", () => this.#original()];
    yield [
      "together",
      () => {
        const total = (this.proof?.original?.record.samples ?? 0) + record.samples;
        if (total > 60)
          throw new Fault(
            Known.fields,
            `the two have ${total} samples, and an hour has 60`,
            "TooManyTogether",
          );
        return `the two have ${count(total, "sample")}`;
      },
    ];
  }

  async #loadProof(): Promise<shapes.ProofFile> {
    const shape = this.kind === "Supplement" ? shapes.supplementProofFile : shapes.proofFile;
    this.proof ??= await needed(this.site, shape, this.bundle, proofPath(entryName(this.record)));
    return this.proof;
  }

  /** 8. */
  async #original(): Promise<Said> {
    const original = this.proof?.original as shapes.Original;
    const { domain } = this.site.chain;
    const isSame = (["machineId", "site", "hourStart"] as const).every(
      (key) => original.record[key] === this.record[key],
    );
    if (!isSame || this.record.prevHash !== recordHash(original.record, domain)) {
      throw refusal(Known.beside, "WrongOriginal");
    }
    const { post } = await this.site.hour(this.record.hourStart);
    const verdict = await checkRecord(original, domain, this.machine, post);
    if (verdict === "Valid")
      return "prevHash is the hash of this machine's record of the hour, which verifies";
    const needs =
      verdict === "HourNotPosted" ? Known.everything : verdict === "HourVoid" ? Known.fields : Known.beside;
    throw new Fault(needs, `the original fails with ${verdict}`, "OriginalInvalid");
  }

  /** 10. If the two differ, neither can be relied on. */
  async #compareWithLedger(): Promise<void> {
    const { client, ledger } = this.site.chain;
    const proof = await this.#loadProof().catch(orNothing);
    const claim = (
      record: shapes.SignedRecord,
      { index, proof }: Pick<shapes.Original, "index" | "proof"> = NOWHERE,
    ) => ({ record: signedFields(record), signature: record.signature, index, proof }) as const;
    const own = claim(this.record, proof);
    const original = claim(proof?.original?.record ?? this.record, proof?.original);
    const theirs = await (this.record.batch === undefined
      ? readContract(client, {
          ...ledger,
          functionName: "checkRecord",
          args: [own.record, own.signature, own.index, own.proof],
        })
      : readContract(client, {
          ...ledger,
          functionName: "checkSupplement",
          args: [this.record.batch, own, original],
        }));
    const ours = this.stop ? (this.stop.verdict ?? "BadProof") : "Valid";
    if (VERDICTS[theirs] !== ours) {
      throw new Error(
        `The Ledger's verdict is ${VERDICTS[theirs]} and the local one ${ours}. Try another RPC endpoint.`,
      );
    }
    if (!this.stop) this.checks.push(check("contract", "passed", "the Ledger gives the same verdict"));
  }

  /** 11. */
  #custodian(): Said {
    if (this.record.custodian === this.bundle.post?.key) return "the file names the key that signed it";
    throw new Fault(Known.file, `the file names ${this.record.custodian}, who did not sign it`);
  }

  /** 12. */
  async #leases(): Promise<Said> {
    const { leases } = await this.#loadProof();
    if (!linesMatch(leases, this.record))
      throw new Fault(Known.beside, "the tenants' lines do not add up to it");
    const rents = leases.map(
      (line) =>
        `tenant ${line.tenantRef.slice(0, 10)}... has ${money(charge(line.gpuSeconds, line.rateUsdcPerGpuHour))} of rent`,
    );
    return rents.join(", ") || "none";
  }

  /** 13. */
  async checkSamples(): Promise<Said> {
    const { record, bundle, site } = this;
    const path = samplesPath(entryName(record));
    if (this.known === Known.beside && !(await bundle.read(path).catch(orNothing))) {
      return ["skipped", "its samples were not given, so it is not recomputed"];
    }
    const file = await needed(
      site,
      this.kind === "Supplement" ? shapes.lateSamplesFile : shapes.samplesFile,
      bundle,
      path,
    );
    if (file.machineId !== record.machineId || file.hourStart !== record.hourStart) {
      throw new Fault(Known.beside, "its samples are those of another machine or hour");
    }
    const head = await site.head(file, this.machine as Machine).catch((error) => {
      throw error instanceof InvalidSamples
        ? new Fault(Known.beside, `a sample is altered or invented: ${error.message}`)
        : error;
    });
    const { lines, figures } = recompute(file);
    if (claimOf(figures) !== claimOf(record) || !isSameLine(figures, record)) {
      throw new Fault(
        Known.beside,
        `it claims ${claimOf(record)}, and its samples and agreements give ${claimOf(figures)}`,
      );
    }
    const given = this.proof?.leases ?? lines;
    if (given.length !== lines.length || !lines.every((line, n) => isSameLine(line, given[n]))) {
      throw new Fault(Known.beside, "its tenants' lines are not those that its samples and agreements give");
    }
    this.samples = { ...file, head };
    const signed = `the meter signed ${count(record.samples, "sample")}`;
    if (file.ended) return `${signed}, which add up to ${claimOf(record)}`;
    return ["warning", `${signed} but not the hour's end: the other minutes are late, lost or withheld`];
  }
}

/** 5. */
function posted(post: Post | undefined, isHour: boolean): Said {
  const noun = isHour ? "hour" : "batch";
  if (!post) {
    const detail = `the Ledger has no such ${noun}: it is not posted yet, or the RPC endpoint is behind`;
    throw new Fault(Known.everything, detail, isHour ? "HourNotPosted" : "BatchNotPosted");
  }
  if (post.voided) {
    throw new Fault(
      Known.nothing,
      `the ${noun} is void: ${post.key} posted it and was revoked`,
      isHour ? "HourVoid" : "BatchVoid",
    );
  }
  const when = timeName(post.postedAt);
  return post.late && isHour ? ["warning", `posted late, at ${when}`] : `posted at ${when} and not void`;
}

function needed<S extends GenericSchema>(
  site: Site,
  shape: S,
  bundle: Bundle,
  file: string,
): Promise<InferOutput<S>> {
  return site.load(shape, bundle, file).catch((error) => {
    throw error instanceof SledgerError ? new Fault(Known.bundle, error.message) : error;
  });
}

/**
 * The entry `name` as the source gives it, or a record that was `given` in its place. A lone check says why there
 * is none. If one of its files has a fault, the bundle's CID shows whether that is the site's or the source's.
 */
export async function checkFetched(
  site: Site,
  bundle: Bundle,
  name: string,
  { given, asksLedger = false }: { given?: shapes.SignedRecord; asksLedger?: boolean } = {},
): Promise<Entry | Check> {
  const attempt = async (files: Bundle, known: Known): Promise<[Entry | Check, isInDoubt: boolean]> => {
    try {
      const entry = given
        ? new Entry(site, files, given, await site.chain.machine(given.machineId), known)
        : await Entry.read(site, files, name, known);
      const { record } = entry;
      const isElsewhere = record.site !== site.name || (await site.bundleOf(record)).name !== bundle.name;
      if (isElsewhere || entryName(record) !== name) {
        // Wherever a source may have put it, another hour's record has no place in this hour's tree.
        const needs = bundle.isHour && isElsewhere && (await entry.isInTree()) ? Known.fields : Known.bundle;
        throw new Fault(
          needs,
          `${recordPath(name)} holds the record of ${record.machineId} in ${hourName(record.hourStart)}`,
        );
      }
      await entry.run(asksLedger);
      const hasFailed = entry.checks.some((each) => each.status === "failed");
      return [entry, !hasFailed && entry.faults.some((fault) => fault.needs <= Known.bundle)];
    } catch (fault) {
      if (!(fault instanceof Fault)) throw fault;
      const isEvidence = Math.max(known, Known.fields) >= fault.needs;
      return [check("source", isEvidence ? "failed" : "unknown", fault.message), !isEvidence];
    }
  };
  const [found, isInDoubt] = await attempt(bundle, given ? Known.file : Known.nothing);
  const proved = isInDoubt && bundle.post && (await site.asPosted(bundle, name).catch(orNothing));
  return proved ? (await attempt(proved, Known.bundle))[0] : found;
}
