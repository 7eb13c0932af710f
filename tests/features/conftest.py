"""Fixtures for the tests of OAuth sign-in and DKIM."""

import os
import tempfile
from pathlib import Path

import pytest
from features.service_user import SERVICE, running_as
from features.sign_in import MAILBOX, Authorize
from features.signatures import Keys, sign_with
from harness.daemon import Daemon
from harness.programs import need, need_root
from harness.relay import Relay
from harness.tokens import Provider
from senders.ways import Route


@pytest.fixture
def provider(cleanup):
    """Rotates its refresh tokens, and revokes each one that is used."""
    return cleanup.enter_context(Provider())


@pytest.fixture
def mailbox(make_relay, provider):
    """A relay that takes the provider's access tokens."""
    return make_relay(tls="starttls", tokens=provider.valid)


@pytest.fixture
def account(mailbox, provider):
    """Makes the [[relay]] table for `mailbox`. Keywords go into [relay.oauth]."""
    return lambda **oauth: mailbox.settings(username=MAILBOX, connections=1, oauth=provider.settings(**oauth))


@pytest.fixture
def authorize(cleanup):
    """Starts `mailqueued authorize`, and ends it after the test."""
    return lambda *arguments, **options: cleanup.enter_context(Authorize(*arguments, **options))


@pytest.fixture
def service(cleanup):
    """A daemon, not yet started, whose `program` runs as SERVICE. Its folder is root's, as /var/lib is."""
    need_root()
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mailqueued-"))).resolve()
    folder.chmod(0o755)
    daemon = Daemon(folder, program=running_as(SERVICE))
    daemon.config_path.chmod(0o644)
    daemon.database.parent.mkdir(0o700)
    os.chown(daemon.database.parent, SERVICE, SERVICE)
    cleanup.callback(daemon.close)
    cleanup.callback(lambda: print(daemon.log_tail()))
    return daemon


@pytest.fixture(scope="package")
def keys(tmp_path_factory):
    need("opendkim")
    return Keys(tmp_path_factory.mktemp("keys"), ["example.com", "example.net", "xn--bcher-kva.example"])


def run_signing_route(folder, keys, *, rewrite_from=None, **relay_options):
    with Relay(**relay_options) as relay:
        config = {"queue": {"default_from": "default@example.com"}}
        daemon = Daemon(folder, relay.settings(rewrite_from=rewrite_from), config)
        with sign_with(daemon, keys.table("example.com"), keys.table("example.net")):
            yield Route(daemon, relay)


@pytest.fixture(scope="package")
def signing(tmp_path_factory, keys):
    """A route that signs for example.com and example.net, to a relay with every extension."""
    yield from run_signing_route(tmp_path_factory.mktemp("signing"), keys)


@pytest.fixture(scope="package")
def signing_7bit(tmp_path_factory, keys):
    """To a relay with neither 8BITMIME nor SMTPUTF8."""
    yield from run_signing_route(tmp_path_factory.mktemp("signing_7bit"), keys, extensions=("PIPELINING", "SIZE"))


@pytest.fixture(scope="package")
def rewriting(tmp_path_factory, keys):
    """To a relay that has rewrite_from."""
    yield from run_signing_route(tmp_path_factory.mktemp("rewriting"), keys, rewrite_from="noreply@example.net")
