"""`dkim-key` makes a key and prints its DNS record. While a key cannot be read, its mail waits."""

import os
import re
import stat

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from features.service_user import SERVICE, STRANGER, may, run_as_root
from features.signatures import Verifiers, pem_of, record_of, sign_with, signatures_of
from harness.programs import need

NAME = "mail._domainkey.example.com"


def printed_record(output):
    """The text of the TXT record, from the line for a zone file. DNS limits each string to 255 bytes."""
    strings = re.findall(r'"([^"]*)"', output[output.index(NAME) :])
    assert max(map(len, strings)) <= 255
    return "".join(strings)


@pytest.fixture
def key_file(tmp_path):
    return tmp_path / "dkim.pem"


@pytest.fixture
def daemon(make_daemon, relay, key_file):
    """Not yet started, and its key does not exist."""
    return sign_with(
        make_daemon(relay, start=False), {"domain": "example.com", "selector": "mail", "key_file": key_file}
    )


def test_a_new_key_signs_mail_that_the_printed_record_verifies(daemon, relay, key_file, tmp_path):
    need("opendkim")
    done = daemon.run("dkim-key", "example.com")
    assert serialization.load_pem_private_key(key_file.read_bytes(), None).key_size == 2048
    assert stat.S_IMODE(key_file.stat().st_mode) & 0o027 == 0
    assert key_file.read_text().splitlines()[5] not in done.stdout + done.stderr
    daemon.wait_for_event("sent", id=daemon.start().send())
    Verifiers(tmp_path, {NAME: printed_record(done.stdout)}).assert_signed(relay.mails[0])


@pytest.mark.parametrize("form", ["PKCS8", "TraditionalOpenSSL"])
def test_an_existing_key_is_kept_and_used(daemon, relay, keys, key_file, form):
    key = keys.private["example.com"]
    key_file.write_bytes(pem := pem_of(key, getattr(serialization.PrivateFormat, form)))
    assert printed_record(daemon.run("dkim-key", "Example.COM").stdout).endswith(record_of(key).partition("p=")[2])
    assert key_file.read_bytes() == pem
    daemon.wait_for_event("sent", id=daemon.start().send())
    keys.assert_signed(relay.mails[0])


def test_a_file_that_is_no_key_is_named_and_not_replaced(daemon, key_file):
    key_file.write_text("something else")
    done = daemon.run("dkim-key", "example.com", check=False)
    assert done.returncode != 0
    assert str(key_file) in done.stderr
    assert "Traceback" not in done.stderr
    assert key_file.read_text() == "something else"


def test_a_domain_without_a_table_is_told_to_add_one(daemon, key_file):
    done = daemon.run("dkim-key", "example.net", check=False)
    assert done.returncode != 0
    assert "[[dkim]]" in done.stderr
    assert not key_file.exists()


@pytest.mark.parametrize("name", ["dkim.pem", "new-folder/dkim.pem"])
def test_a_key_that_root_makes_can_be_read_by_the_service_alone(service, relay, name):
    secrets = service.folder / "secrets"
    key_file = secrets / name
    secrets.mkdir(0o750)
    os.chown(secrets, 0, SERVICE)
    service.configure(relay=relay)
    sign_with(service, {"domain": "example.com", "selector": "mail", "key_file": key_file})
    run_as_root(service, "dkim-key", "example.com", umask=0o077)
    secrets.chmod(0o755)
    assert not may(STRANGER, "-r", key_file)
    assert may(SERVICE, "-r", key_file)
    service.wait_for_event("sent", id=service.start().send())
    assert len(signatures_of(relay.mails[0].data)) == 1


@pytest.mark.parametrize("fault", ["missing", "empty", "cut short", "encrypted", "not RSA"])
def test_mail_waits_for_a_key_that_cannot_be_read(daemon, relay, keys, key_file, fault):
    key = keys.private["example.com"]
    contents = {
        "empty": b"",
        "cut short": pem_of(key)[:800],
        "encrypted": pem_of(key, password=b"secret"),
        "not RSA": pem_of(ec.generate_private_key(ec.SECP256R1())),
    }
    if fault in contents:
        key_file.write_bytes(contents[fault])
    daemon.configure(queue={"max_tries": 1})
    row_id = daemon.start().send()
    assert str(key_file) in daemon.wait_for(lambda: daemon.rows(id=row_id)[0]["error"])
    check = daemon.run("check", check=False)
    assert check.returncode != 0
    assert str(key_file) in check.stdout + check.stderr
    assert daemon.rows(state="failed") == relay.mails == []
    key_file.write_bytes(pem_of(key))
    daemon.wait_for_event("sent", id=row_id)
    keys.assert_signed(relay.mails[0])
    assert "Traceback" not in daemon.log()


def test_a_missing_key_holds_up_no_other_domain(daemon, relay, keys):
    sign_with(daemon, *daemon.config["dkim"], keys.table("example.net")).start()
    for number in range(5):
        daemon.send(sender=f"app{number}@example.com", to=f"user{number}@example.org")
    daemon.wait_for(lambda: sum(bool(row["error"]) for row in daemon.rows()) >= 3)
    for sender in ("app@example.net", "app@example.org"):
        daemon.wait_for_event("sent", id=daemon.send(sender=sender), timeout=10)
    assert daemon.events("relay_stopped") == []
    keys.assert_signed(relay.mails[0], "example.net")
    assert [mail.sender for mail in relay.mails] == ["app@example.net", "app@example.org"]


def test_a_key_that_is_removed_lets_nothing_leave_unsigned(daemon, relay, keys, key_file):
    key_file.write_bytes(pem_of(keys.private["example.com"]))
    daemon.wait_for_event("sent", id=daemon.start().send())
    key_file.unlink()
    daemon.send()
    daemon.wait_for(lambda: all(row["error"] for row in daemon.rows()))
    key_file.write_bytes(pem_of(keys.private["example.com"]))
    daemon.wait_until_empty()
    assert len(relay.mails) == 2
    keys.assert_signed(relay.mails[1])


def test_a_reload_begins_signing_and_changes_the_key(make_daemon, relay, keys):
    daemon = make_daemon(relay)
    for table in (keys.table(), keys.table(selector="next", key_file=keys.table("example.net")["key_file"])):
        sign_with(daemon, table).run("reload")
        daemon.wait_for_event("sent", id=daemon.send())
    keys.assert_signed(relay.mails[0])
    records = {"next._domainkey.example.com": record_of(keys.private["example.net"])}
    Verifiers(daemon.folder, records).assert_signed(relay.mails[1])
