/** A deployment's contracts, as one block shows them. */

import {
  type Address,
  BaseError,
  type Client,
  ContractFunctionRevertedError,
  createClient,
  hexToString,
  http,
  type Transport,
  type TypedDataDomain,
} from "viem";
import { getBlock, getChainId, getCode, readContract } from "viem/actions";
import { ledgerAbi, registryAbi, settlementAbi } from "./abis.js";
import { SledgerError } from "./report.js";
import { domainOf, type Machine, type Post, packId } from "./rules.js";
import { type Content, type Deployment, deploymentFile, parse } from "./shapes.js";
import { memory } from "./sources.js";

export const DEVELOPMENT_CHAINS = [1337, 31337, 131277322940537];

// Some providers take no larger batch.
const CALLS_IN_A_REQUEST = 10;

/** `rpc` is an RPC endpoint's URL, or a viem transport. Connect again to see later blocks. */
export async function connect(deploymentJson: Content, rpc: string | Transport): Promise<Chain> {
  const deployment = parse(deploymentFile, deploymentJson);
  const transport = typeof rpc === "string" ? http(rpc, { batch: { batchSize: CALLS_IN_A_REQUEST } }) : rpc;
  const client = createClient({ transport, ccipRead: false });
  const [chainId, block] = await Promise.all([getChainId(client), getBlock(client)]);
  if (chainId !== deployment.chainId) {
    throw new SledgerError(
      `The RPC endpoint serves chain ${chainId}, but the deployment is on chain ${deployment.chainId}.`,
    );
  }
  const age = Math.floor(Date.now() / 1000) - Number(block.timestamp);
  if (age > deployment.maxBlockAgeSeconds && !DEVELOPMENT_CHAINS.includes(chainId)) {
    throw new SledgerError(
      `The RPC endpoint's last block is ${age} seconds old. Try another, or check your clock.`,
    );
  }
  const chain = new Chain(client, deployment, block.number, Number(block.timestamp));
  const registry =
    (await getCode(client, chain.ledger)) &&
    (await readContract(client, { ...chain.ledger, functionName: "registry" }));
  if (registry !== chain.registry.address) {
    throw new SledgerError("The RPC endpoint does not hold this deployment. Check both.");
  }
  return chain;
}

export class Chain {
  readonly domain: TypedDataDomain;
  readonly registry;
  readonly ledger;
  readonly #machines = memory<Promise<Machine | undefined>>();
  readonly #posts = memory<Promise<Post | undefined>>();

  constructor(
    readonly client: Client,
    readonly deployment: Deployment,
    readonly blockNumber: bigint,
    readonly time: number,
  ) {
    this.domain = domainOf(deployment.chainId, deployment.contracts.Ledger);
    this.registry = this.at("Registry", registryAbi);
    this.ledger = this.at("Ledger", ledgerAbi);
  }

  /** What viem needs to call one of the contracts in this block. */
  at<Abi>(name: string, abi: Abi): { address: Address; abi: Abi; blockNumber: bigint } {
    return { address: addressOf(this.deployment, name), abi, blockNumber: this.blockNumber };
  }

  /** Throws unless the file is of this Ledger, and the Settlement and its parts belong to that. */
  async requireBilling({ chainId, ledger }: { chainId: number; ledger: Address }): Promise<void> {
    if (chainId !== this.deployment.chainId || ledger !== this.ledger.address) {
      throw new SledgerError(
        `it is for the Ledger ${ledger} on chain ${chainId}, which is another deployment`,
      );
    }
    if (!this.deployment.contracts.Invoices) return;
    const settlement = this.at("Settlement", settlementAbi);
    const wired = await Promise.all([
      readContract(this.client, { ...settlement, functionName: "ledger" }),
      readContract(this.client, { ...settlement, functionName: "parts" }),
    ]);
    const listed = ["Ledger", "Payouts", "Invoices"].map((name) => addressOf(this.deployment, name));
    if (wired.join() !== listed.join())
      throw new SledgerError("the deployment's contracts do not belong together");
  }

  governance(): Promise<Address> {
    return readContract(this.client, { ...this.registry, functionName: "owner" });
  }

  machine(id: string): Promise<Machine | undefined> {
    return this.#machines(id, () =>
      readContract(this.client, { ...this.registry, functionName: "getMachine", args: [packId(id)] }).then(
        (listed) => ({ ...listed, id, site: hexToString(listed.site, { size: 32 }) }),
        (error) => (refusalOf(error) === "UnknownMachine" ? undefined : Promise.reject(error)),
      ),
    );
  }

  hour(site: string, start: number): Promise<Post | undefined> {
    const args = [packId(site), BigInt(start)] as const;
    return this.#posts(`${site} hour ${start}`, () =>
      readContract(this.client, { ...this.ledger, functionName: "getHour", args }).then(ifPosted),
    );
  }

  batch(site: string, number: number): Promise<Post | undefined> {
    const args = [packId(site), number] as const;
    return this.#posts(`${site} batch ${number}`, () =>
      readContract(this.client, { ...this.ledger, functionName: "getBatch", args }).then(ifPosted),
    );
  }

  nextBatch(site: string): Promise<number> {
    return readContract(this.client, { ...this.ledger, functionName: "nextBatch", args: [packId(site)] });
  }

  /** The numbers of the batches that were posted from that time on. */
  async batchesSince(site: string, time: number): Promise<number[]> {
    const next = await this.nextBatch(site);
    let [low, high] = [1, next];
    while (low < high) {
      const middle = (low + high) >>> 1;
      if (((await this.batch(site, middle))?.postedAt ?? 0) >= time) high = middle;
      else low = middle + 1;
    }
    return Array.from({ length: next - low }, (_, n) => low + n);
  }

  async custodianKeys(site: string) {
    const name = packId(site);
    const { keyCount } = await readContract(this.client, {
      ...this.registry,
      functionName: "getSite",
      args: [name],
    });
    const key = (_: unknown, n: number) =>
      readContract(this.client, { ...this.registry, functionName: "getKey", args: [name, n] });
    return Promise.all(Array.from({ length: keyCount }, key));
  }
}

export function addressOf(deployment: Deployment, name: string): Address {
  const address = deployment.contracts[name];
  if (!address) throw new SledgerError(`The deployment has no ${name}.`);
  return address;
}

/** The name of the contract's error, if that is what viem threw. */
export function refusalOf(error: unknown): string | undefined {
  const cause =
    error instanceof BaseError && error.walk((each) => each instanceof ContractFunctionRevertedError);
  return cause instanceof ContractFunctionRevertedError ? cause.data?.errorName : undefined;
}

function ifPosted(post: Omit<Post, "postedAt"> & { postedAt: bigint }): Post | undefined {
  return post.postedAt ? { ...post, postedAt: Number(post.postedAt) } : undefined;
}
