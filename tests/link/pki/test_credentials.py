import ssl
import time
from datetime import UTC, datetime

import pytest

from fedtier.common.errors import InputError, MalformedError
from fedtier.link.pki.credentials import FILE, Identity, clock_problem, identify, load_credentials
from fedtier.link.pki.enrolment import Enrolment, enrol


@pytest.fixture
def pi(tmp_path):
    enrol(tmp_path / "fleet", Enrolment(["pi", "other"], "client", tmp_path, days=10))
    return tmp_path / "pi"


def test_an_identity_is_what_openssl_reads_in_the_certificate(pi):
    own = load_credentials(pi, "client")
    (pi / "own.pem").write_bytes(own.certificate)
    read = ssl._ssl._test_decode_cert(str(pi / "own.pem"))
    start, end = (ssl.cert_time_to_seconds(read[field]) for field in ("notBefore", "notAfter"))
    assert own.identity == Identity("pi", "client", read["serialNumber"].lower().lstrip("0"), start, end)
    assert (start, end) == pytest.approx((time.time() - 86400, time.time() + 864000), abs=600)
    assert "PRIVATE" not in repr(own)


def test_what_names_no_node_is_malformed(pi):
    own = load_credentials(pi, "client")
    for pem in (b"", b"\xff", own.key, own.certificate[:200], own.parents):
        with pytest.raises(MalformedError):
            identify(pem)


def test_a_missing_file_is_named_with_the_remedy(tmp_path):
    with pytest.raises(InputError, match=r"credentials\.pem is missing.*fedtier enrol"):
        load_credentials(tmp_path / "absent", "edge")


def test_a_file_cut_short_anywhere_is_damaged(pi):
    whole = (pi / FILE).read_bytes()
    for length in range(0, len(whole) - 2, 97):
        (pi / FILE).write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"damaged.*--renew"):
            load_credentials(pi, "client")


def test_another_nodes_key_does_not_match(pi):
    own, other = (load_credentials(folder, "client").key for folder in (pi, pi.with_name("other")))
    (pi / FILE).write_bytes((pi / FILE).read_bytes().replace(own, other))
    with pytest.raises(InputError, match="do not match"):
        load_credentials(pi, "client")


def test_a_devices_folder_is_not_an_edges(pi):
    with pytest.raises(InputError, match=r"a device, not an edge.*fedtier client"):
        load_credentials(pi, "edge")


def test_a_key_that_others_can_read_is_tightened(pi):
    (pi / FILE).chmod(0o644)
    load_credentials(pi, "client")
    assert (pi / FILE).stat().st_mode & 0o777 == 0o600


def test_on_windows_mode_bits_say_nothing_and_are_left_alone(pi, monkeypatch):
    (pi / FILE).chmod(0o666)
    monkeypatch.setattr("sys.platform", "win32")
    assert load_credentials(pi, "client").identity.name == "pi"
    assert (pi / FILE).stat().st_mode & 0o777 == 0o666


def test_a_clock_outside_the_certificates_life_is_named():
    start, end = (datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in (2030, 2031))
    identity = Identity("pi", "client", "1", start, end)
    assert clock_problem(identity, start) is clock_problem(identity, end) is None
    assert all(part in clock_problem(identity, 0) for part in ("1970-01-01", "2030-01-01", "set the clock"))
    assert all(part in clock_problem(identity, end + 1) for part in ("expired on 2031-01-01", "--renew", "set the"))
