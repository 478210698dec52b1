import subprocess
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

import pytest

from sledger.chain.signers import RemoteSigner
from sledger.errors import UnreachableError
from sledger.system.http import Client, fetch, request
from tests.support.devices import serve
from tests.support.programs import closed_port

NESTED = b'{"jsonrpc": "2.0", "id": 0, "result": %b%b}' % (b"[" * 200_000, b"]" * 200_000)
BOUNDS = {"limit": 1000, "seconds": 30}
FINISHED = []


class Awkward(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.strip("/")
        self.send_response({"moved": 307, "s3cret": 401}.get(path, 200))
        self.send_header("Location", "/who")
        self.end_headers()
        with suppress(OSError):
            for _ in range(10_000 if path in ("long", "moved") else 0):
                self.wfile.write(bytes(100_000))
            said = {"nested": NESTED, "list": b"[]", "who": self.headers.get("Authorization", "").encode()}
            self.wfile.write(said.get(path, path.encode()))
            FINISHED.append(path)

    do_POST = do_GET  # noqa: N815


@pytest.fixture(scope="module")
def url():
    with serve(Awkward) as url:
        yield url


def test_fetch__an_answer_past_its_limit__is_refused(url):
    with pytest.raises(UnreachableError, match="more than the limit of 1,000 bytes"):
        fetch(f"{url}/long", **BOUNDS)


def test_fetch__redirected_with_a_long_body__follows_without_reading_it(url):
    assert fetch(f"{url}/moved", headers={"Authorization": "me"}, **BOUNDS) == b"me"
    assert "moved" not in FINISHED


@pytest.mark.parametrize("options", [{"body": b"{}"}, {"client": Client(direct=True)}])
def test_fetch__a_post_or_a_direct_client__is_not_redirected(url, options):
    with pytest.raises(UnreachableError, match="HTTP 307"):
        fetch(f"{url}/moved", **BOUNDS, **options)


def test_request__netrc_names_the_host__the_given_authorization_is_sent(url, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login someone password else\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))

    assert request(f"{url}/who", headers={"Authorization": "Bearer mine"}, **BOUNDS).body == b"Bearer mine"


def test_client__a_proxy_is_set__only_a_direct_one_goes_around_it(url, monkeypatch):
    with closed_port() as port:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("no_proxy", "")

        assert fetch(f"{url}/here", client=Client(direct=True), **BOUNDS) == b"here"
        with pytest.raises(UnreachableError, match="ProxyError"):
            fetch(f"{url}/here", **BOUNDS)


def test_command__the_endpoint_answers_deeply_nested_json__gives_a_clear_error(url, posted_site):
    # In a process of its own, since this once ended in a segmentation fault.
    arguments = ["site", "show", "SIM-1", "--deployment", posted_site.deployment, "--rpc", f"{url}/nested"]
    limited = 'ulimit -v 2000000; ulimit -t 30; exec "$@"'
    command = ["sh", "-c", limited, "sh", sys.executable, "-c", "from sledger.cli import main; main()"]

    ended = subprocess.run([*command, *arguments], capture_output=True, text=True)

    assert (ended.returncode, ended.stderr.count("\n")) == (2, 1), ended.stderr
    assert "did not answer with a JSON object of at most 200 levels" in ended.stderr


@pytest.mark.parametrize(("path", "words"), [("list", "JSON object"), ("s3cret", "HTTP 401")])
def test_command__the_endpoint_answers_nonsense__says_so_without_its_key(
    sledger, url, posted_site, path, words
):
    result = sledger(
        "site", "show", "SIM-1", "--deployment", posted_site.deployment, "--rpc", f"{url}/{path}"
    )

    assert (result.code, words in result.err, "s3cret" in result.err) == (2, True, False)


def test_remote_signer__answers_deeply_nested_json__gives_a_clear_error(url):
    with pytest.raises(UnreachableError, match=r"The signer at .* JSON object"):
        RemoteSigner(f"{url}/nested", "0x" + "11" * 20).sign_transaction({})
