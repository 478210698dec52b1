"""anvil's own accounts serve as the remote signer."""

import json
import ssl
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
import requests
import tomlkit
import trustme
from eth_account import Account

from sledger.chain.signers import RemoteSigner
from sledger.custodian.config import Keyring, KeySource
from sledger.demo.site import SITE
from sledger.errors import SledgerError, UnreachableError
from sledger.protocol.fields import pack_id
from sledger.protocol.signing import CURVE_ORDER
from sledger.system.config import parse_toml
from tests.support.devices import serve


@contextmanager
def quirky_signer(rpc, change_request=lambda request: request, change_signature=lambda signature: signature):
    """Passes requests with the right token on to anvil."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = requests.post(rpc, json=change_request(request), timeout=30).json()
            if request["method"] == "eth_signTypedData_v4":
                answer["result"] = "0x" + change_signature(bytes.fromhex(answer["result"][2:])).hex()
            self.send_response(200 if self.headers["Authorization"] == "Bearer token" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def use_signer(rig, site):
    def use(url, token="token"):
        address = site.chain.node.web3.eth.accounts[1]
        rig.signers[address] = RemoteSigner(url, address, token)
        rig.govern("nameKey", pack_id(SITE), address)
        return address

    return use


def high_s(signature):
    s = CURVE_ORDER - int.from_bytes(signature[32:64])
    return signature[:32] + s.to_bytes(32) + bytes([55 - signature[64]])


def test_remote_signer__named__accepts_and_posts_records_and_supplements(rig, site, use_signer):
    address = use_signer(site.rpc)
    rig.meter(0, [0])
    rig.work(1)
    rig.meter(0, [1])
    rig.work(1, 60)

    assert {rig.record(0)["custodian"], rig.supplements(1)[0]["custodian"]} == {address}
    assert (rig.verify(0).valid, rig.verify_batch(1).valid) == (True, True)


@pytest.mark.parametrize("quirk", [high_s, lambda signed: signed[:64] + bytes([signed[64] - 27])], ids="sv")
def test_remote_signer__other_form_of_signature__is_normalised(rig, site, use_signer, quirk):
    with quirky_signer(site.rpc, change_signature=quirk) as url:
        use_signer(url)
        rig.work(1, 120)

    assert rig.verify(0).valid


@pytest.mark.parametrize(
    ("old", "new", "what"),
    [("SIM-0001", "SIM-0009", "record"), ('"value": "0x0"', '"value": "0x1"', "transaction")],
)
def test_remote_signer__signs_something_else__is_not_believed(rig, site, use_signer, old, new, what):
    with quirky_signer(site.rpc, lambda request: json.loads(json.dumps(request).replace(old, new))) as url:
        use_signer(url)
        with pytest.raises(UnreachableError, match=f"did not sign the {what} as asked"):
            rig.work(1, 120)

    assert rig.hours_posted == 0


def test_remote_signer__wrong_token__says_what_to_check_without_showing_it(rig, site, use_signer):
    with quirky_signer(site.rpc) as url:
        use_signer(url, "hunter2")
        with pytest.raises(UnreachableError, match="its token") as error:
            rig.work(0)

    assert "hunter2" not in str(error.value)


@pytest.fixture
def web3signer(site, tmp_path):
    """Answers as Web3Signer's source does. Gives an opener of its key, and the methods asked."""
    issuer = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    issuer.issue_cert("127.0.0.1").configure_cert(context)
    issuer.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    client = issuer.issue_cert("custodian")
    issuer.cert_pem.write_to_path(tmp_path / "ca.pem")
    client.cert_chain_pems[0].write_to_path(tmp_path / "client.pem")
    client.private_key_pem.write_to_path(tmp_path / "client-key.pem")
    key, asked = site.keys[1], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append(method := request["method"])
            status, answer = 400, {"error": {"code": -32601, "message": "Method not found"}}
            if method == "eth_signTypedData":
                signed = Account.sign_typed_data(key.secret, full_message=json.loads(request["params"][1]))
                status, answer = 200, {"result": signed.signature.to_0x_hex()}
            if method == "eth_signTransaction":
                signed = Account.sign_transaction(request["params"][0], key.secret)
                status, answer = 200, {"result": signed.raw_transaction.to_0x_hex()}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def open_key(**changes):
        files = {"ca_file": "ca.pem", "certificate": "client.pem", "key_file": "client-key.pem"} | changes
        table = {
            "signer": url,
            "address": key.address,
            **{name: file for name, file in files.items() if file},
        }
        source = parse_toml(KeySource, tomlkit.dumps(table), tmp_path / "custodian.toml")
        return Keyring(lambda: [source]).signers[0]

    with serve(Handler, tls=context) as url:
        yield open_key, asked


def test_web3signer__with_a_client_certificate__signs_an_hour(rig, site, web3signer):
    open_key, asked = web3signer
    rig.signers[site.keys[1].address] = open_key()
    rig.name_next_key()
    rig.work(1, 120)

    assert (rig.record(0)["custodian"], rig.verify(0).valid) == (site.keys[1].address, True)
    assert (asked.count("eth_signTypedData_v4"), asked.count("eth_signTypedData")) == (1, 2)


@pytest.mark.parametrize(
    ("changes", "cure"),
    [
        ({"certificate": None, "key_file": None}, "certificate"),
        ({"ca_file": None}, "certificate that is not trusted"),
        ({"key_file": None}, "certificate and key_file together"),
        ({"key_file": "ca.pem"}, "not a certificate and its key"),
        ({"certificate": "absent.pem"}, "absent.pem.*No such file"),
    ],
)
def test_web3signer__wrong_files__says_what_to_mend(web3signer, changes, cure):
    open_key, asked = web3signer

    with pytest.raises(SledgerError, match=cure):
        open_key(**changes).sign_transaction({})
    assert asked == []
