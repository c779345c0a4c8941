"""Object stores are asked with the address and credentials that the user already has."""

import contextlib
import http.server
import json
import os
import subprocess
import threading

import botocore.session
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from scripts.object_stores import Bucket
from scripts.store_proxy import Proxy
from tests.support.command import COMMAND
from tfx_balance.storage import buckets, files


class Handler(http.server.BaseHTTPRequestHandler):
    """A store in which every file holds the request's headers, and a service that numbers its tokens."""

    tokens = 0
    region = ""

    def answer(self, document):
        body = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("x-amz-bucket-region", self.region)
        self.send_header("Last-Modified", self.date_time_string())
        self.send_header("ETag", "1")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        self.answer({name.lower(): value for name, value in self.headers.items()})

    do_HEAD = do_GET

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        Handler.tokens += 1
        self.answer(
            {"access_token": f"token-{Handler.tokens}", "expires_in": 1 if Handler.tokens == 1 else 3600}
        )

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(handler, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        buckets.forget()
        try:
            with Bucket("", Proxy("127.0.0.1", [server.server_port])).as_default() as bucket:
                os.environ.update(CLOUDSDK_CONFIG=str(tmp_path), GOOGLE_BASE_URL=bucket.proxy.url())
                yield server
        finally:
            buckets.forget()
            server.shutdown()


@pytest.fixture
def url(tmp_path):
    with serving(Handler, tmp_path):
        yield os.environ["GOOGLE_BASE_URL"]


def headers(path="s3://bucket/file"):
    return json.loads(files.read(path))


def unset(*names):
    for name in names:
        del os.environ[name]


def test_s3_keys_in_the_environment(url):
    os.environ.update(AWS_ACCESS_KEY_ID="mine", AWS_SESSION_TOKEN="session", AWS_REGION="eu-west-3")
    sent = headers()
    assert "Credential=mine/" in sent["authorization"] and "/eu-west-3/" in sent["authorization"]
    assert sent["x-amz-security-token"] == "session"


def test_an_s3_profile_with_its_region_and_address(url, tmp_path):
    (tmp_path / "config").write_text(f"[profile work]\nregion = ap-south-1\nendpoint_url = {url}\n")
    (tmp_path / "keys").write_text("[work]\naws_access_key_id = worker\naws_secret_access_key = dummy\n")
    unset("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "S3_ENDPOINT")
    os.environ.update(
        AWS_PROFILE="work",
        AWS_CONFIG_FILE=f"{tmp_path}/config",
        AWS_SHARED_CREDENTIALS_FILE=f"{tmp_path}/keys",
    )
    # Checked before any request, so that a wrong address is never asked.
    assert botocore.session.Session().create_client("s3").meta.endpoint_url == url
    signature = headers()["authorization"]
    assert "Credential=worker/" in signature and "/ap-south-1/" in signature


@pytest.mark.parametrize("configured", ["", "us-west-2"])
def test_a_bucket_is_asked_for_its_region(url, monkeypatch, configured):
    monkeypatch.setattr(Handler, "region", "eu-north-1")
    os.environ["AWS_REGION"] = configured
    assert "/eu-north-1/" in headers()["authorization"]


def test_without_credentials_a_public_bucket_opens(url):
    unset("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "STORAGE_EMULATOR_HOST")
    assert "authorization" not in headers()
    assert "authorization" not in headers("gs://bucket/file")


def test_wrong_settings_are_named_and_may_be_put_right(url):
    os.environ["AWS_PROFILE"] = "mistyped"
    with pytest.raises(OSError, match=r"s3://bucket/file failed.*mistyped"):
        headers()
    unset("AWS_PROFILE")
    assert "Credential=test/" in headers()["authorization"]


def test_a_missing_certificate_file_is_no_missing_object(url, tmp_path):
    os.environ["AWS_CA_BUNDLE"] = f"{tmp_path}/authority.pem"
    with pytest.raises(OSError, match=r"authority\.pem does not exist"):
        files.size("s3://bucket/file")


def test_googles_default_credentials_are_renewed_and_never_go_to_an_emulator(url, tmp_path):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "project_id": "test",
        "client_email": "test@example.com",
        "token_uri": url,
    }
    (tmp_path / "account.json").write_text(
        json.dumps({**account, "private_key": key.decode(), "private_key_id": "1"})
    )
    os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = f"{tmp_path}/account.json"
    assert "authorization" not in headers("gs://bucket/file")
    unset("STORAGE_EMULATOR_HOST")
    sent = [headers("gs://other/file")["authorization"] for _ in range(3)]
    assert sent == ["Bearer token-1", "Bearer token-2", "Bearer token-2"]


class GoogleMachine(Handler):
    """A metadata server that gives the machine's token, and a store that refuses everyone."""

    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        if self.headers["Metadata-Flavor"]:
            self.answer({"email": "default", "access_token": "machine", "expires_in": 3600})
        else:
            self.send_error(403)

    do_HEAD = do_GET

    def end_headers(self):
        self.send_header("Metadata-Flavor", "Google")
        self.send_header("Content-Type", "application/json")
        super().end_headers()


def test_the_command_uses_the_machines_account_for_a_bucket_and_only_for_that(tmp_path):
    (tmp_path / "rows.csv").write_text("x,label\n" + "".join(f"{i},{i % 2}\n" for i in range(20)))
    with serving(GoogleMachine, tmp_path) as server:
        # These are the only two addresses at which google-auth looks for a metadata server.
        address = f"127.0.0.1:{server.server_port}"
        os.environ.update(GCE_METADATA_HOST=address, GCE_METADATA_IP=address, GCE_METADATA_MTLS_MODE="none")
        unset("NO_GCE_CHECK", "STORAGE_EMULATOR_HOST")
        server.asked = []

        def run(data, output):
            line = [COMMAND, "run", data, "--label", "label", "--output", output]
            return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)

        assert run("rows.csv", "local").returncode == 0
        assert server.asked == []
        assert "was refused" in run("gs://bucket/rows.csv", "remote").stderr
        assert {token for path, token in server.asked if path.startswith("/bucket")} == {"Bearer machine"}
