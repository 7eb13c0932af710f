"""A refresh token that the provider rotates is never lost, and is kept where only the service can reach it."""

import concurrent.futures
import os
import stat

import pytest
from features.service_user import SERVICE, STRANGER, may, run_as_root
from features.sign_in import deliver, deliver_with_new_token, files_with, token_dir
from harness.daemon import PROGRAM


@pytest.fixture
def token_file(provider, tmp_path):
    path = tmp_path / "refresh-token"
    path.write_text(f"{provider.new_refresh_token()}\n")
    return path


@pytest.fixture
def daemon(make_daemon, account, token_file):
    """Not yet started. Its config is as 0.1.0 had it: a refresh_token_file, and no auth_url."""
    return make_daemon(account(auth_url=None, refresh_token_file=token_file), start=False)


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_rotated_token_outlasts_a_restart(daemon, provider, token_file, end):
    original = token_file.read_text()
    for _ in range(3):
        deliver(daemon.start())
        getattr(daemon, end)()
        provider.valid.clear()
    assert provider.refusals == []
    assert len({request.form["refresh_token"] for request in provider.requests}) >= 3
    assert token_file.read_text() == original


def test_a_token_that_is_not_rotated_goes_on_working(make_daemon, account, authorize, provider, mailbox):
    provider.rotates = False
    daemon = make_daemon(account(), start=False)
    authorize(daemon).complete()
    deliver(daemon.start())
    deliver_with_new_token(daemon, mailbox)
    deliver_with_new_token(daemon.restart(), mailbox)
    assert provider.refusals == []


def test_a_rotated_token_outlasts_a_reload_that_changes_the_relay(daemon, provider, mailbox):
    deliver(daemon.start())
    daemon.configure(relay=daemon.config["relay"][0] | {"name": "renamed", "connections": 2})
    daemon.run("reload")
    deliver_with_new_token(daemon, mailbox)
    assert provider.refusals == []


@pytest.mark.parametrize("action", ["stop", "reload"])
def test_a_token_that_is_on_its_way_at_a_stop_or_reload_is_kept(daemon, provider, mailbox, action):
    provider.answering.clear()
    daemon.start().wait_for(lambda: provider.requests)
    daemon.configure(relay=daemon.config["relay"][0] | {"connections": 2})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        ended = pool.submit(daemon.stop if action == "stop" else lambda: daemon.run("reload"))
        concurrent.futures.wait([ended], timeout=1.5)
        provider.answering.set()
        ended.result()
    deliver_with_new_token(daemon.start() if action == "stop" else daemon, mailbox)
    assert provider.refusals == []


@pytest.mark.parametrize("stopped", [False, True], ids=["running", "stopped"])
def test_a_changed_refresh_token_file_supersedes_the_stored_token(daemon, provider, mailbox, token_file, stopped):
    deliver(daemon.start())
    if stopped:
        daemon.stop()
    provider.live.clear()
    token_file.write_text(provider.new_refresh_token())
    deliver_with_new_token(daemon.start() if stopped else daemon, mailbox)
    deliver_with_new_token(daemon.restart(), mailbox)
    assert provider.refusals == []


def test_a_file_that_is_written_again_with_the_same_token_supersedes_nothing(daemon, provider, mailbox, token_file):
    deliver(daemon.start())
    text = token_file.read_text()
    token_file.unlink()
    token_file.write_text(text)
    deliver_with_new_token(daemon, mailbox)
    assert provider.refusals == []


def test_a_sign_in_supersedes_a_revoked_token_in_the_file(make_daemon, account, authorize, provider, token_file):
    provider.revoke()
    daemon = make_daemon(account(refresh_token_file=token_file), start=False)
    authorize(daemon).complete()
    deliver(daemon.start())
    assert provider.refusals == []


def test_a_sign_in_needs_no_refresh_token_file_yet(make_daemon, account, authorize, tmp_path):
    daemon = make_daemon(account(refresh_token_file=tmp_path / "not-there"), start=False)
    authorize(daemon).complete()
    deliver(daemon.start())


def test_another_mailbox_does_not_get_the_stored_token(make_daemon, account, authorize, mailbox):
    daemon = make_daemon(account(), start=False)
    authorize(daemon).complete()
    daemon.configure(relay=account() | {"username": "other@example.com"})
    daemon.start().send()
    assert "authorize" in daemon.wait_for_row(state="deferred")["error"]
    assert mailbox.logins == []


def test_check_does_not_use_up_the_token_before_the_first_start(daemon, provider):
    daemon.run("check")
    daemon.run("check")
    deliver(daemon.start())
    assert provider.refusals == []


def test_check_does_not_use_up_the_token_of_a_running_daemon(daemon, provider, mailbox):
    deliver(daemon.start())
    daemon.run("check")
    deliver_with_new_token(daemon, mailbox)
    daemon.run("check")
    assert provider.refusals == []


def test_check_and_the_daemon_do_not_spend_one_token_twice(daemon, provider, mailbox):
    provider.answering.clear()
    daemon.start().wait_for(lambda: provider.requests)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        check = pool.submit(daemon.run, "check")
        concurrent.futures.wait([check], timeout=2)
        provider.answering.set()
        check.result()
    deliver_with_new_token(daemon, mailbox)
    assert provider.refusals == []


def test_two_relays_that_share_a_token_do_not_revoke_each_others(daemon, provider, mailbox):
    (table,) = daemon.config["relay"]
    daemon.configure(relay=[table | {"name": "shop", "senders": ["@example.net"]}, table])
    deliver(daemon.start())
    daemon.wait_for_event("sent", id=daemon.send(sender="orders@example.net"))
    deliver_with_new_token(daemon, mailbox)
    assert provider.refusals == []


def test_the_token_is_kept_in_a_private_folder_beside_the_databases(daemon, provider):
    deliver(daemon.start())
    (path,) = files_with(provider.live, daemon.folder)
    assert path.parent == token_dir(daemon)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]


def test_token_dir_chooses_the_folder(daemon, account, provider, token_file, tmp_path):
    daemon.configure(relay=account(refresh_token_file=token_file, token_dir=tmp_path / "tokens"))
    deliver(daemon.start())
    assert [path.parent for path in files_with(provider.live, tmp_path)] == [tmp_path / "tokens"]


def test_check_does_not_spend_a_token_whose_successor_it_could_not_keep(daemon, account, provider, token_file):
    unusable = token_file / "tokens"
    daemon.configure(relay=account(refresh_token_file=token_file, token_dir=unusable))
    done = daemon.run("check", check=False)
    assert str(unusable) in done.stdout + done.stderr
    assert provider.live == {token_file.read_text().strip()}


def test_a_daemon_that_cannot_store_tokens_says_so_and_still_sends(daemon, account, provider, mailbox, token_file):
    """As a config from 0.1.0 must, in a read-only container that has no volume for them."""
    unusable = token_file / "tokens"
    daemon.configure(relay=account(auth_url=None, refresh_token_file=token_file, token_dir=unusable))
    deliver(daemon.start())
    deliver_with_new_token(daemon, mailbox)
    assert str(unusable) in daemon.log()
    daemon.configure(relay=daemon.config["relay"][0] | {"connections": 2})
    daemon.run("reload")
    deliver_with_new_token(daemon, mailbox)
    assert provider.refusals == []


def test_a_token_that_could_not_be_stored_is_still_used_once_the_folder_is_mended(daemon, provider, mailbox):
    deliver(daemon.start())
    provider.answering.clear()
    asked = len(provider.requests)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        delivery = pool.submit(deliver_with_new_token, daemon, mailbox)
        daemon.wait_for(lambda: len(provider.requests) > asked)
        token_dir(daemon).chmod(0o777)
        provider.answering.set()
        delivery.result()
    assert "cannot be kept" in daemon.log()
    token_dir(daemon).chmod(0o700)
    deliver_with_new_token(daemon, mailbox)
    assert provider.refusals == []


def test_a_sign_in_supersedes_a_token_that_the_daemon_could_not_store(
    daemon, account, authorize, provider, mailbox, token_file, tmp_path
):
    obstacle = tmp_path / "volume"
    obstacle.touch()
    daemon.configure(relay=account(refresh_token_file=token_file, token_dir=obstacle / "tokens"))
    deliver(daemon.start())
    assert str(obstacle) in daemon.log()
    obstacle.unlink()
    provider.live.clear()
    authorize(daemon).complete()
    deliver_with_new_token(daemon, mailbox)
    assert provider.refusals == []


@pytest.fixture
def service(service, account, mailbox):
    mailbox.tls = "none"  # The service user cannot reach the test's certificate authority.
    service.configure(relay=account())
    return service


def test_a_token_that_root_writes_is_the_services_alone(service, authorize, provider, mailbox):
    authorize(service, program=PROGRAM).complete()
    (path,) = files_with(provider.live, service.folder)
    assert (may(SERVICE, "-r", path), may(SERVICE, "-w", path.parent)) == (True, True)
    assert (may(STRANGER, "-r", path), may(STRANGER, "-w", path.parent)) == (False, False)
    deliver(service.start())
    run_as_root(service, "check")
    deliver_with_new_token(service, mailbox)
    deliver_with_new_token(service.restart(), mailbox)
    assert provider.refusals == []
    assert {each.stat().st_uid for each in token_dir(service).iterdir()} == {SERVICE}


def test_members_of_the_databases_group_cannot_reach_the_token(service, authorize, provider):
    os.chown(service.database.parent, SERVICE, STRANGER)
    service.database.parent.chmod(0o2770)
    authorize(service, program=PROGRAM).complete()
    deliver(service.start())
    (path,) = files_with(provider.live, service.folder)
    assert may(STRANGER, "-w", service.database.parent)
    assert (may(STRANGER, "-r", path), may(STRANGER, "-w", path.parent)) == (False, False)


def test_volumes_that_belong_to_root_and_the_services_group_are_enough(service, authorize, provider, mailbox):
    """Kubernetes mounts them so."""
    for folder in (service.database.parent, token_dir(service)):
        folder.mkdir(exist_ok=True)
        os.chown(folder, 0, SERVICE)
        folder.chmod(0o2775)
    authorize(service).complete("paste")
    deliver(service.start())
    deliver_with_new_token(service.restart(), mailbox)
    (path,) = files_with(provider.live, service.folder)
    assert not may(STRANGER, "-r", path)
    assert provider.refusals == []
