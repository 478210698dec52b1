"""A proxy in front of anvil that behaves as hosted providers, rollups and other makes of node do."""

import http.client
import json
import random
import socket
import sys
import time
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock, Thread
from urllib.parse import urlsplit

from eth_abi import encode
from eth_account.typed_transactions import TypedTransaction
from hexbytes import HexBytes

from sledger.protocol.fields import keccak

KEY = "k3y-in-the-path"
L1_ORACLE = "0x420000000000000000000000000000000000000F"
_BY_HASH = ("eth_getTransactionReceipt", "eth_getTransactionByHash")
_AT_A_BLOCK = {"eth_getBlockByNumber": 0} | dict.fromkeys(
    ("eth_call", "eth_estimateGas", "eth_getBalance", "eth_getCode", "eth_getTransactionCount"), 1
)


def _selector(signature):
    return "0x" + keccak(signature.encode())[:4].hex()


def _error(code, message, **more):
    return {"error": {"code": code, "message": message, **more}}


def _error_string(text):
    data = _selector("Error(string)") + encode(["string"], [text]).hex()
    return _error(3, f"execution reverted: {text}", data=data)


class HttpError(Exception):
    """Its arguments are the status and the headers."""


@dataclass
class Outside:
    """Every behaviour is off until it is set, and can be changed while it runs. Shares are of calls."""

    anvil: str
    seed: int = 0
    # Rate limits. With `limit_every` alone the answer is HTTP 429, and with `limits_vary` also a JSON error.
    limit_every: int = 0
    limits_vary: bool = False
    retry_after: str | None = None
    calls_a_second: int = 0
    largest_batch: int = 1000
    # Failures that carry `data` and repeat the URL's path, and failures of the provider's gateway.
    error_share: float = 0
    down: bool = False
    # A transaction arrives, and its answer does not.
    lost_share: float = 0
    nethermind: bool = False
    # For this many calls after a transaction is mined, its receipt shows and its block does not.
    lag_calls: int = 0
    stalled_at: int | None = None
    # Behind a load balancer: only the machine that answers a method has seen nothing after its block.
    behind: dict = field(default_factory=dict)
    # Logs of earlier blocks are left out, or if `expired` refused.
    logs_from: int = 0
    expired: bool = False
    log_range: int = 0
    # A wider range is not refused, and times out.
    slow_range: int = 0
    log_times: bool = True
    indexing_share: float = 0
    besu: bool = False
    # The sequencer takes no transaction for this share of tries. If `silent`, the endpoint does not say so.
    halt_share: float = 0
    silent: bool = False
    least_tip: int = 0
    # Arbitrum: gas for the L1 price, which rises to `l1_gas_then` as soon as it has been estimated.
    l1_gas: int = 0
    l1_gas_then: int | None = None
    # OP Stack: wei on top of the gas.
    l1_fee: int = 0
    usdc: bool = False
    # The endpoint fails from the moment that a transaction has reached the chain.
    down_after_sending: bool = False
    # After block `hole_after`, the chain has this many empty blocks that anvil lacks.
    hole: int = 0
    hole_after: int = 0

    url: str = ""
    calls: Counter = field(default_factory=Counter)
    # What it did, and each transaction that it was sent.
    troubles: Counter = field(default_factory=Counter)
    sent: list = field(default_factory=list)

    def __post_init__(self):
        self._random, self._recent, self._lock = random.Random(self.seed), deque(), Lock()
        self._lagging_at, self._lag_left = None, 0
        self._connection = http.client.HTTPConnection(urlsplit(self.anvil).netloc, timeout=60)

    def direct(self, method, *params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        self._connection.request("POST", "/", json.dumps(request), {"Content-Type": "application/json"})
        answer = json.load(self._connection.getresponse())
        return {name: answer[name] for name in ("result", "error") if name in answer}

    def close(self):
        self._connection.close()

    def answer(self, asked):
        with self._lock:
            if self.down:
                raise HttpError(502, {})
            if isinstance(asked, list) and len(asked) > self.largest_batch:
                return {
                    "jsonrpc": "2.0",
                    "id": None,
                    **self._trouble("batch", _error(-32600, "batch too large")),
                }
            answers = [
                {"jsonrpc": "2.0", "id": each["id"], **self._one(each["method"], list(each["params"]))}
                for each in (asked if isinstance(asked, list) else [asked])
            ]
            return answers if isinstance(asked, list) else answers[0]

    def _happens(self, share):
        return share and self._random.random() < share

    def _trouble(self, name, answer):
        self.troubles[name] += 1
        return answer

    def _one(self, method, params):
        self.calls[method] += 1
        if self._is_limited():
            self.troubles["limit"] += 1
            if self.limits_vary and self._happens(0.6):
                return _error(self._random.choice((-32005, -32007, -32016)), "capacity exceeded")
            raise HttpError(429, {"Retry-After": self.retry_after} if self.retry_after else {})
        if self._happens(self.error_share):
            data = self._random.choice((None, {"cause": "upstream"}, "0x", "timeout"))
            message = f'Post "https://user:{KEY}@upstream.example/v2/{KEY}?key={KEY}": no answer for {KEY}'
            return self._trouble("error", _error(self._random.choice((-32000, -32603)), message, data=data))
        if method in _BY_HASH and self._happens(self.indexing_share):
            text = "transaction indexing is in progress"
            return self._trouble("indexing", _error(-32000, text, data=text))
        if method == "eth_sendRawTransaction":
            return self._send(*params)
        if method == "eth_getLogs":
            return self._logs(*params)
        return self._as_its_make(method, params, self._read(method, params))

    def _is_limited(self):
        now = time.monotonic()
        while self._recent and self._recent[0] < now - 1:
            self._recent.popleft()
        if self.calls_a_second and len(self._recent) >= self.calls_a_second:
            return True
        self._recent.append(now)
        return self.limit_every and self.calls.total() % self.limit_every == 0

    def _shown(self):
        """The block that it takes for the last, if that is not anvil's."""
        self._lag_left -= 1
        return (
            self.stalled_at
            if self.stalled_at is not None
            else self._lagging_at
            if self._lag_left >= 0
            else None
        )

    def _read(self, method, params):
        shown, place = self._shown(), _AT_A_BLOCK.get(method)
        shown = self.behind.get(method, shown)
        if method == "eth_maxPriorityFeePerGas" and self.least_tip:
            return {"result": hex(self.least_tip)}
        if method.startswith("evm_"):
            self._lag_left = 0
        if method == "eth_blockNumber" and shown is not None:
            return {"result": hex(self._outer(shown))}
        if place is not None and len(params) > place:
            block = params[place]
            if block.startswith("0x"):
                params[place] = hex(number := self._inner(int(block, 16)))
                if shown is not None and number > shown:
                    unknown = _error(-32000, "header not found") if place else {"result": None}
                    return self._trouble("lag", unknown)
            elif shown is not None:
                params[place] = self._trouble("lag", hex(shown))
        answer = self.direct(method, *params)
        if method == "eth_blockNumber":
            return {"result": hex(self._outer(int(answer["result"], 16)))}
        if isinstance(result := answer.get("result"), dict):
            is_ahead = (
                self.stalled_at is not None and int(result.get("blockNumber") or "0x0", 16) > self.stalled_at
            )
            return {"result": None if is_ahead else self._renumbered(result)}
        return answer

    def _as_its_make(self, method, params, answer):
        call = params[0] if method in ("eth_call", "eth_estimateGas") else {}
        if self.l1_fee and call.get("to") == L1_ORACLE:
            return self._trouble("l1 fee", {"result": f"0x{self.l1_fee:064x}"})
        if self.usdc and (refusal := self._usdc(call, answer)):
            answer = self._trouble("usdc", refusal)
        if method == "eth_estimateGas" and "result" in answer:
            answer = {"result": hex(int(answer["result"], 16) + self.l1_gas)}
            if self.l1_gas_then is not None:
                self.l1_gas, self.l1_gas_then = self.l1_gas_then, None
        if self.nethermind and answer.get("error", {}).get("code") == 3:
            data = f"Reverted {answer['error'].get('data', '0x')}"
            return self._trouble("nethermind", _error(-32015, "VM execution error.", data=data))
        return answer

    def _usdc(self, call, answer):
        """The test token's refusals as USDC's, whose permit asks an account with code to judge it."""
        if str(answer.get("error", {}).get("data")).startswith(_selector("Frozen()")):
            return _error_string("Blacklistable: account is blacklisted")
        data = call.get("data", "")
        permit = data.startswith(_selector("permit(address,address,uint256,uint256,uint8,bytes32,bytes32)"))
        deposit = data.startswith(_selector("depositWithPermit(uint128,uint256,uint8,bytes32,bytes32)"))
        owner = "0x" + data[34:74] if permit else call.get("from")
        if (permit or deposit) and self.direct("eth_getCode", owner, "latest")["result"] != "0x":
            return _error_string(
                "EIP2612: invalid signature" if permit else "ERC20: transfer amount exceeds allowance"
            )
        return None

    def _send(self, raw):
        self.sent.append(transaction := TypedTransaction.from_bytes(HexBytes(raw)).as_dict())
        transaction["hash"] = "0x" + keccak(bytes(HexBytes(raw))).hex()
        if self.stalled_at is not None or self._happens(self.halt_share):
            taken = self.silent or self.stalled_at is not None
            answer = {"result": transaction["hash"]} if taken else _error(-32000, "sequencer is unavailable")
            return self._trouble("halt", answer)
        if transaction["maxPriorityFeePerGas"] < self.least_tip:
            return _error(-32000, "transaction underpriced")
        if transaction["gas"] < self.l1_gas + 21_000:
            return self._trouble("stale gas", _error(-32000, "intrinsic gas too low"))
        before = int(self.direct("eth_blockNumber")["result"], 16)
        answer = self.direct("eth_sendRawTransaction", raw)
        if "result" in answer and self.lag_calls:
            self._lagging_at, self._lag_left = before, self._random.randint(1, self.lag_calls)
        self.down |= self.down_after_sending and "result" in answer
        if "result" in answer and self._happens(self.lost_share):
            raise self._trouble("lost", HttpError(504, {}))
        if self.besu and "already imported" in answer.get("error", {}).get("message", ""):
            return self._trouble("besu", _error(-32000, "Known transaction"))
        return answer

    def _logs(self, query):
        first, last = int(query["fromBlock"], 16), int(query["toBlock"], 16)
        if self.log_range and last - first >= self.log_range:
            return self._trouble(
                "range", _error(-32005, f"query exceeds the block range of {self.log_range}")
            )
        if self.slow_range and last - first >= self.slow_range:
            raise HttpError(504, {})
        if first < self.logs_from:
            self.troubles["pruned"] += 1
            if self.expired:
                return _error(4444, "pruned history unavailable")
        inner = {"fromBlock": hex(self._inner(first)), "toBlock": hex(self._inner(last))}
        logs = map(self._renumbered, self.direct("eth_getLogs", query | inner)["result"])
        kept = [log for log in logs if max(first, self.logs_from) <= int(log["blockNumber"], 16) <= last]
        return {"result": [log if self.log_times else log | {"blockTimestamp": None} for log in kept]}

    def _outer(self, number):
        return number + self.hole * (number > self.hole_after)

    def _inner(self, number):
        return number if number <= self.hole_after else max(self.hole_after, number - self.hole)

    def _renumbered(self, fields):
        numbers = {name: fields[name] for name in ("number", "blockNumber") if fields.get(name)}
        return fields | {name: hex(self._outer(int(value, 16))) for name, value in numbers.items()}


def pass_by(node, blocks):
    """Mines blocks that leave the pool's transactions where they are."""
    pool = node.ask("txpool_content")["pending"]
    hashes = [each["hash"] for by_nonce in pool.values() for each in by_nonce.values()]
    waiting = [node.ask("eth_getRawTransactionByHash", each) for each in hashes]
    node.ask("anvil_dropAllTransactions")
    node.ask("anvil_mine", blocks)
    for raw in waiting:
        node.attempt("eth_sendRawTransaction", raw)


@contextmanager
def outside(anvil, **behaviours):
    proxy = Outside(anvil, **behaviours)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", -1

        def do_POST(self):
            self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            length = int(self.headers["Content-Length"])
            if len(content := self.rfile.read(length)) < length:
                raise ConnectionAbortedError
            asked = json.loads(content)
            try:
                status, headers, body = 200, {}, json.dumps(proxy.answer(asked)).encode()
            except HttpError as error:
                (status, headers), body = error.args, f"No luck with {self.path}".encode()
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, request, client_address):
            """A killed client is no fault of the proxy."""
            if not isinstance(sys.exception(), ConnectionError):
                super().handle_error(request, client_address)

    with Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        proxy.url = f"http://127.0.0.1:{server.server_port}/v2/{KEY}"
        try:
            yield proxy
        finally:
            server.shutdown()
            proxy.close()
