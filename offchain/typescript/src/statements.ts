/** Checks a statement of what some machines earned. */

import type { Address } from "viem";
import { readContract } from "viem/actions";
import { payoutsAbi, settlementAbi } from "./abis.js";
import { Site } from "./bundles.js";
import type { Chain } from "./chain.js";
import {
  type Check,
  check,
  count,
  either,
  grouped,
  hourName,
  money,
  type Report,
  report,
  some,
} from "./report.js";
import { HOUR, type Machine, overlapIn, packId, sum } from "./rules.js";
import { type Content, type Earnings, parse, type StatedPeriod, statementFile } from "./shapes.js";
import type { Source } from "./sources.js";
import { counted, NOT_CHECKED, type Progress, readUsage, type Usage, unreadSince } from "./usage.js";

export interface StatementOptions {
  source?: Source | undefined;
  progress?: Progress | undefined;
}

export async function verifyStatement(
  chain: Chain,
  file: Content,
  options: StatementOptions = {},
): Promise<Report> {
  const { owner, periods } = parse(statementFile, file);
  const ids = [...new Set(periods.flatMap((period) => period.machines.map((each) => each.machineId)))];
  const title = `Statement of ${ids.length > 1 ? count(ids.length, "machine") : ids[0]}`;
  const fault = contradiction(owner, periods);
  if (fault) return report(title, [check("form", "failed", fault)]);
  const checks: Check[] = [];
  for (const period of periods) {
    await chain.requireBilling(period);
    const found = await checkPeriod(
      new Site(chain, period.site, options.source),
      owner,
      period,
      options.progress,
    );
    const where = `${period.site} from ${hourName(period.start)} until ${hourName(period.end)}`;
    checks.push(...found.map((each) => ({ ...each, detail: `${where}: ${each.detail}` })));
  }
  const scope = check("scope", "skipped", `${NOT_CHECKED} Payments are not checked.`);
  return report(title, [...checks, scope]);
}

/** Each figure may be true, and their sum still mislead. */
function contradiction(owner: Address | null, periods: readonly StatedPeriod[]): string | undefined {
  if (periods.some(({ start, end }) => start % HOUR || end % HOUR || start >= end))
    return "one of its periods does not consist of whole hours";
  const spans = new Map<string, StatedPeriod[]>();
  for (const period of periods) {
    for (const { machineId, share } of period.machines) {
      if ((share === null) !== (owner === null))
        return "it gives a share without an owner, or an owner without a share";
      if (!spans.get(machineId)?.push(period)) spans.set(machineId, [period]);
    }
  }
  for (const [id, own] of spans) {
    const twice = overlapIn(own);
    if (twice) return `it counts ${hourName(twice.start)} of ${id} twice`;
  }
  return undefined;
}

async function checkPeriod(
  site: Site,
  owner: Address | null,
  period: StatedPeriod,
  progress: Progress | undefined,
): Promise<Check[]> {
  const { chain } = site;
  if (
    !(await chain.hour(site.name, period.end - HOUR)) ||
    period.lastBatch >= (await chain.nextBatch(site.name))
  ) {
    return [check("posted", "unknown", "the Ledger lacks an hour or a batch that it counts")];
  }
  const ids = period.machines.map((each) => each.machineId);
  const listed = await Promise.all(ids.map((id) => chain.machine(id)));
  const stranger = ids.find((_, n) => listed[n]?.site !== site.name);
  if (stranger) return [check("machines", "failed", `${site.name} has no machine ${stranger}`)];

  const shares = owner ? [await checkShares(chain, owner, period)] : [];
  const usage = await readUsage(site, listed as Machine[], period, progress);
  const own = usage.problems.filter(({ batch }) => batch <= period.lastBatch);
  const later = usage.problems.filter(({ batch }) => batch > period.lastBatch).map(({ batch }) => batch);
  const isVoided = [...usage.posts.values()].some((post) => post.voided);
  const figures = period.machines.map((stated) => {
    const id = stated.machineId;
    const [claimed, then, now] = [stated, earned(usage, id, period.lastBatch), earned(usage, id)].map(
      inWords,
    );
    if (claimed !== then) {
      const doubt = isVoided ? ". Posts may have been voided since it was made" : "";
      const status = isVoided || own.some((each) => each.status === "unknown") ? "unknown" : "failed";
      return check("figures", status, `it gives ${id} ${claimed}, and the records give ${then}${doubt}`);
    }
    if (now !== then) return check("figures", "warning", `later batches have changed ${id} to ${now}`);
    return check("figures", "passed", `${id} earned ${claimed}`);
  });
  return [
    own[0]
      ? check("records", own[0].status, some(own.map((each) => each.detail)))
      : check("records", "passed", "each record, supplement and correction verifies"),
    ...figures,
    ...(later.length ? [unreadSince(Math.min(...later))] : []),
    ...shares,
  ];
}

type Figures = Omit<Earnings, "machineId" | "share">;

function earned(usage: Usage, machineId: string, lastBatch?: number): Figures {
  const hours = usage.histories
    .filter((history) => history[0]?.record.machineId === machineId)
    .map((history) => counted(history, lastBatch))
    .filter((entries) => entries.length);
  const records = hours.flat().map((entry) => entry.record);
  return {
    hours: hours.length,
    gpuSeconds: records.reduce((total, record) => total + record.gpuSeconds, 0),
    energyWh: records.reduce((total, record) => total + record.energyWh, 0),
    earnedUsdc: sum(records.map((record) => record.grossUsdc)),
  };
}

function inWords({ earnedUsdc, hours, gpuSeconds, energyWh }: Figures): string {
  return `${money(earnedUsdc)} for ${count(hours, "hour")}, ${grouped(gpuSeconds)} GPU-seconds and ${grouped(energyWh)} Wh`;
}

async function checkShares(chain: Chain, owner: Address, period: StatedPeriod): Promise<Check> {
  const shares = some(
    period.machines.map(({ machineId, share }) => `${(share ?? 0) / 10_000}% of ${machineId}`),
  );
  return either(
    "shares",
    await hasShares(chain, owner, period),
    `the chain gives ${owner} ${shares}`,
    `the chain does not give ${owner} ${shares}`,
  );
}

/** An owner is paid by the site's periods, and the stated hours may since have become several. */
async function hasShares(chain: Chain, owner: Address, stated: StatedPeriod): Promise<boolean> {
  const { client } = chain;
  const [payouts, settlement] = [chain.at("Payouts", payoutsAbi), chain.at("Settlement", settlementAbi)];
  const args = [packId(stated.site), stated.start] as const;
  const [{ end }, [, , nextStart]] = await Promise.all([
    readContract(client, { ...payouts, functionName: "getPeriod", args }),
    readContract(client, { ...payouts, functionName: "getSite", args: [args[0]] }),
  ]);
  if (!end && (!nextStart || stated.start !== nextStart)) return false;
  const terms = await readContract(client, { ...settlement, functionName: "getTerms", args });
  const isRight = async ({ machineId, share }: Earnings) => {
    const [standing] = await readContract(client, {
      ...payouts,
      functionName: "getStandings",
      args: [[packId(machineId)], stated.start],
    });
    // A machine with no listed owner is that of the site's terms.
    const owners = standing?.owners.length ? standing.owners : [{ owner: terms.owner, parts: 1_000_000 }];
    return owners.find((each) => each.owner === owner)?.parts === share;
  };
  if (!(await Promise.all(stated.machines.map(isRight))).every(Boolean)) return false;
  return !end || end >= stated.end || hasShares(chain, owner, { ...stated, start: end });
}
