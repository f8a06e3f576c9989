"""A moto server on loopback. Import both fixtures: `from tests.support.s3 import s3, s3_server`."""

import logging
import os
import uuid
from pathlib import Path

import pytest


class Bucket:
    def __init__(self, client, name=None):
        self.client = client
        self.name = name or f"bucket-{uuid.uuid4().hex[:12]}"
        client.create_bucket(Bucket=self.name)

    def url(self, prefix):
        return f"s3://{self.name}/{prefix}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def upload(self, folder, prefix):
        """Copy a folder into the bucket, and return its s3:// address."""
        for file in Path(folder).rglob("*"):
            if file.is_file():
                self.put(f"{prefix}/{file.relative_to(folder).as_posix()}", file.read_bytes())
        return self.url(prefix)

    def delete(self, prefix):
        for item in self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get(
            "Contents", ()
        ):
            self.client.delete_object(Bucket=self.name, Key=item["Key"])


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    """A boto3 client. For the whole module, os.environ points this process and its children at moto
    alone.
    """
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    home = tmp_path_factory.mktemp("s3")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": home / "config",
            "AWS_SHARED_CREDENTIALS_FILE": home / "credentials",
            "BOTO_CONFIG": home / "boto",
            "MANYLORA_CACHE_DIR": home / "cache",
        }
        for name, value in settings.items():
            patch.setenv(name, str(value))
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        yield boto3.Session().client("s3")
        server.stop()


@pytest.fixture
def s3(s3_server):
    """An empty `Bucket`. In a module-scoped fixture, make one with `Bucket(s3_server)`."""
    return Bucket(s3_server)
