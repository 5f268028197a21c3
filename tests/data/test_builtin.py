import gzip
import hashlib
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from fedtier.common.errors import InputError
from fedtier.data import builtin

IMAGES = "train-images-idx3-ubyte.gz"


@pytest.fixture
def publisher(monkeypatch, tmp_path):
    """A server on loopback with a Fashion-MNIST of five images. Each image's pixels equal its label."""
    contents = {}
    for prefix, labels in [("train", [3, 1, 4]), ("t10k", [9, 2])]:
        pixels = b"".join(bytes([label]) * 784 for label in labels)
        contents[f"{prefix}-images-idx3-ubyte.gz"] = struct.pack(">4I", 2051, len(labels), 28, 28) + pixels
        contents[f"{prefix}-labels-idx1-ubyte.gz"] = struct.pack(">2I", 2049, len(labels)) + bytes(labels)
    files, asked = {name: gzip.compress(content) for name, content in contents.items()}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(name := self.path.lstrip("/"))
            self.send_response(200 if name in files else 404)
            self.end_headers()
            self.wfile.write(files.get(name, b""))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setattr(builtin, "DOWNLOAD_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(builtin, "CHECKSUMS", {n: hashlib.sha256(c).hexdigest() for n, c in contents.items()})
        monkeypatch.setattr(builtin, "DEBIAN_FOLDER", tmp_path / "debian")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield SimpleNamespace(files=files, asked=asked, cache=tmp_path / "fedtier" / "fashion-mnist")
        server.shutdown()


def test_fashion_mnist_is_downloaded_once(publisher):
    for source in (builtin.fashion_mnist(), builtin.fashion_mnist()):
        assert source.train.x.shape == (3, 1, 28, 28)
        assert source.train.y.tolist() == source.train.x[:, 0, 27, 27].tolist() == [3, 1, 4]
        assert source.test.y.tolist() == source.test.x[:, 0, 0, 0].tolist() == [9, 2]
    assert sorted(publisher.asked) == sorted(publisher.files)


def test_debians_copy_spares_the_download(publisher):
    builtin.DEBIAN_FOLDER.mkdir()
    for name, packed in publisher.files.items():
        (builtin.DEBIAN_FOLDER / name).write_bytes(packed)
    assert builtin.fashion_mnist().train.y.tolist() == [3, 1, 4]
    assert publisher.asked == []


def test_the_unpacked_copy_is_enough_and_is_made_again_if_damaged(publisher):
    builtin.fashion_mnist()
    unpacked = (publisher.cache / IMAGES).with_suffix("")
    unpacked.write_bytes(unpacked.read_bytes()[:-1] + b"\x07")
    assert builtin.fashion_mnist().train.x[2, 0, 27, 27] == 4
    (publisher.cache / IMAGES).unlink()
    assert builtin.fashion_mnist().train.x[2, 0, 27, 27] == 4
    assert len(publisher.asked) == 4


def test_a_cache_that_cannot_be_written_is_done_without(publisher):
    builtin.DEBIAN_FOLDER.mkdir()
    for name, packed in publisher.files.items():
        (builtin.DEBIAN_FOLDER / name).write_bytes(packed)
    publisher.cache.parent.write_text("a file in the folder's place")
    assert builtin.fashion_mnist().train.y.tolist() == [3, 1, 4]


def test_a_damaged_cache_is_downloaded_again(publisher):
    builtin.fashion_mnist()
    (publisher.cache / IMAGES).write_bytes(publisher.files[IMAGES][:20])
    (publisher.cache / IMAGES).with_suffix("").write_bytes(b"")
    builtin.fashion_mnist()
    assert publisher.asked[4:] == [IMAGES]
    assert (publisher.cache / IMAGES).read_bytes() == publisher.files[IMAGES]


@pytest.mark.parametrize("served", [gzip.compress(b"other pixels"), b"<html>"], ids=["other content", "no gzip"])
def test_a_download_with_another_checksum_is_refused_and_not_kept(publisher, served):
    publisher.files[IMAGES] = served
    with pytest.raises(InputError, match="checksum"):
        builtin.fashion_mnist()
    assert not list(publisher.cache.glob("*"))


def test_a_failed_download_names_the_remedy(publisher):
    publisher.files.clear()
    with pytest.raises(InputError, match=r"404.*dataset-fashion-mnist"):
        builtin.fashion_mnist()
