import itertools
import socket

import fsspec
import pytest

from tests import support
from tests.durability.conftest import child, quick_plot, slow_machine  # noqa: F401

_buckets = itertools.count()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The address of an S3 server on this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log = tmp_path_factory.mktemp("s3") / "log"
    server = support.Process(["-m", "moto.server", "-H", "127.0.0.1", "-p", port], log)
    try:
        server.until(lambda: "Running on" in server.output)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill_group()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A client, and the name of an empty bucket. Other clients find the server too."""
    for name, value in {
        "AWS_ENDPOINT_URL": s3_server,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    s3 = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
    s3.mkdir(name := f"runs-{next(_buckets)}")
    return s3, name
