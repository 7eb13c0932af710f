"""Private authorities, client certificates, `tls_name`, and TLS that is too old."""

import shutil
import ssl
import subprocess
import types

import pytest
from harness.programs import need
from harness.tls import Certificate
from scenes import delivered, refused


def made_by_openssl(folder, *, self_signed):
    """As a how-to would make it. Python's strict checks find extensions missing."""

    def openssl(arguments):
        subprocess.run(["openssl", *arguments.split()], cwd=folder, check=True, capture_output=True)

    new_key = "-newkey rsa:2048 -nodes -keyout"
    if self_signed:
        openssl(f"req -x509 {new_key} key.pem -out cert.pem -subj /CN=relay -addext subjectAltName=IP:127.0.0.1")
    else:
        (folder / "names").write_text("subjectAltName = IP:127.0.0.1\n")
        openssl(f"req -x509 {new_key} ca.key -out ca.pem -subj /CN=Office")
        openssl(f"req {new_key} key.pem -out request.pem -subj /CN=relay")
        openssl("x509 -req -in request.pem -CA ca.pem -CAkey ca.key -CAcreateserial -extfile names -out cert.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return types.SimpleNamespace(server_context=context, ca_file=folder / ("cert.pem" if self_signed else "ca.pem"))


def failure_of_check(make_daemon, settings):
    done = make_daemon(settings, start=False).run("check", check=False)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout.partition("FAILED")[2]


@pytest.mark.parametrize("self_signed", [False, True], ids=["a private CA", "self-signed"])
def test_a_certificate_made_by_plain_openssl_is_trusted(make_daemon, make_relay, tmp_path, self_signed):
    need("openssl")
    relay = make_relay(tls="starttls", certificate=made_by_openssl(tmp_path, self_signed=self_signed))
    delivered(make_daemon(relay))
    assert relay.mails[0].encrypted


def test_a_replaced_ca_file_is_read_without_a_restart(make_daemon, make_relay, certificate, tmp_path):
    ca_file = shutil.copy(certificate.ca_file, tmp_path / "trusted.pem")
    relay = make_relay(tls="starttls")
    daemon = make_daemon(relay.settings(ca_file=ca_file, connections=1))
    delivered(daemon)
    relay.certificate = Certificate(tmp_path / "new")
    relay.drop_connections()
    row_id = refused(daemon)
    assert "certificate" in daemon.rows()[0]["error"]
    shutil.copy(relay.certificate.ca_file, ca_file)
    daemon.wait_for_event("sent", id=row_id)


@pytest.fixture
def client(tmp_path):
    return Certificate(tmp_path / "client", ["app.example.com"])


@pytest.fixture
def make_demanding_relay(make_relay, tmp_path, client):
    """It completes no handshake without `client`'s certificate."""
    own = Certificate(tmp_path / "relay")
    own.server_context.verify_mode = ssl.CERT_REQUIRED
    own.server_context.load_verify_locations(client.ca_file)
    return lambda tls="starttls": make_relay(tls=tls, certificate=own)


@pytest.mark.parametrize("tls", ["starttls", "implicit"])
def test_a_client_certificate_is_presented(make_daemon, make_demanding_relay, client, tls):
    relay = make_demanding_relay(tls)
    delivered(make_daemon(relay.settings(tls_cert=client.cert_file, tls_key=client.key_file)))
    assert len(relay.mails) == 1


def test_a_wrong_client_certificate_is_an_outage_until_it_is_replaced(
    make_daemon, make_demanding_relay, client, tmp_path
):
    stranger = Certificate(tmp_path / "stranger")
    daemon = make_daemon(make_demanding_relay().settings(tls_cert=stranger.cert_file, tls_key=stranger.key_file))
    daemon.wait_for_event("deferred", id=daemon.send())
    daemon.wait_for_event("relay_down")
    shutil.copy(client.cert_file, stranger.cert_file)
    shutil.copy(client.key_file, stranger.key_file)
    daemon.wait_for_event("sent")


def test_check_names_a_key_that_does_not_fit_the_client_certificate(
    make_daemon, make_demanding_relay, client, certificate
):
    settings = make_demanding_relay().settings(tls_cert=client.cert_file, tls_key=certificate.key_file)
    assert f"tls_key {certificate.key_file}" in failure_of_check(make_daemon, settings)


def test_tls_name_is_the_name_that_is_asked_for_and_expected(make_daemon, make_relay, tmp_path):
    own, asked = Certificate(tmp_path / "relay", ["mail.example.com"]), []
    own.server_context.sni_callback = lambda _socket, name, _context: asked.append(name)
    relay = make_relay(tls="starttls", certificate=own)
    delivered(make_daemon(relay.settings(tls_name="mail.example.com")))
    assert set(asked) == {"mail.example.com"}
    assert "tls_name" in failure_of_check(make_daemon, relay)


def test_with_tls_name_a_certificate_for_the_host_is_not_enough(make_daemon, make_relay):
    settings = make_relay(tls="starttls").settings(tls_name="mail.example.com")
    assert "mail.example.com" in failure_of_check(make_daemon, settings)


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion:DeprecationWarning")
@pytest.mark.parametrize(
    ("version", "ciphers"), [("TLSv1", "ALL"), ("TLSv1_2", "eNULL")], ids=["TLS 1.0", "obsolete ciphers"]
)
def test_obsolete_tls_is_refused_and_check_says_so(make_daemon, make_relay, tmp_path, version, ciphers):
    own = Certificate(tmp_path / "relay")
    own.server_context.set_ciphers(f"{ciphers}:@SECLEVEL=0")
    own.server_context.minimum_version = own.server_context.maximum_version = ssl.TLSVersion[version]
    relay = make_relay(tls="starttls", certificate=own, users={"app": "password"})
    failure = failure_of_check(make_daemon, relay)
    assert failure.split()[0] == "TLS"
    assert "obsolete" in failure
    assert relay.logins == []
