"""A static web server and a real S3 server, on loopback."""

import contextlib
import json
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.fleet import free_port, until

KEY, SECRET = "AKIDUMMYKEY0123", "dummy-secret-0123456789"
WEED = shutil.which("weed", path=Path(__file__).parents[3] / ".s3/bin") or shutil.which("weed")


class _Files(SimpleHTTPRequestHandler):
    """Python's own, which knows no ranges. `server.trouble` may answer in its place."""

    def do_GET(self):
        self.server.asked.append(self.path)
        if not self.server.trouble(self):
            super().do_GET()

    def list_directory(self, path):
        self.send_error(403)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def web_server(folder, protocol="HTTP/1.0"):
    handler = type("Handler", (_Files,), {"protocol_version": protocol})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        server.asked, server.trouble = [], lambda _: False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


class S3Server:
    def __init__(self, folder):
        ports = {
            f"{part}.port{kind}": free_port()
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        self.url = f"http://127.0.0.1:{ports['s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
        }
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        config = {"identities": [user | {"actions": ["Admin", "Read", "Write", "List"]}]}
        (folder / "s3.json").write_text(json.dumps(config))
        settings = ports | {"dir": folder, "ip": "127.0.0.1", "master.telemetry": "false"}
        settings |= {"s3": "true", "s3.config": folder / "s3.json", "s3.port.iceberg": 0}
        settings |= {"master.volumeSizeLimitMB": 64, "volume.max": 100, "volume.minFreeSpace": 0}
        with (folder / "log").open("wb") as log:
            command = [WEED, "server", *(f"-{name}={value}" for name, value in settings.items())]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)

    def make_bucket(self, name):
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        config = Config(retries={"total_max_attempts": 1}, region_name="us-east-1")
        self.client = boto3.client("s3", endpoint_url=self.url, config=config, **keys)

        def is_made():
            assert self.process.poll() is None
            with contextlib.suppress(BotoCoreError, ClientError):
                return self.client.create_bucket(Bucket=name)

        until(is_made, 120)
