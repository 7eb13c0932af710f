"""The buttons: what they change, what they ask first, and what they leave alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.ports import HOST


def hold_one(daemon, name, subject="Offer"):
    return daemon.insert(to_address=f"{name}@example.org", subject=subject, state="held")


def test_a_mail_has_the_buttons_that_suit_its_state(ids, get):
    assert {state: {label.rstrip("…") for label in get(f"/mail/{ids[state]}").buttons} for state in ids} == {
        "sent": {"Resend"},
        "failed": {"Retry", "Hold", "Delete", "Resend"},
        "deferred": {"Retry", "Hold", "Delete"},
        "uncertain": {"Release", "Delete"},
        "held": {"Release", "Delete"},
        "scheduled": {"Hold", "Release", "Delete"},
    }


def test_pause_and_resume_work_and_are_logged(daemon, relay, get):
    paused = get().press("Pause")
    assert "Sending is paused" in paused.text
    row_id = daemon.send()
    daemon.wait_for_event("paused")
    assert relay.mails == []
    assert "Pause sending" in paused.press("Resume").buttons
    daemon.wait_for_event("sent", id=row_id)
    assert [event["action"] for event in daemon.events("web", user="ann", client=HOST)] == ["pause", "resume"]


def test_retry_hold_and_release_act_at_once_and_are_logged(daemon, relay, ids, get):
    relay.clear_faults()
    get(f"/mail/{ids['failed']}").press("Retry")
    held = get(f"/mail/{ids['deferred']}").press("Hold")
    assert daemon.states()["deferred@example.org"] == "held"
    held.press("Release")
    get(f"/mail/{ids['scheduled']}").press("Release")
    daemon.wait_for(lambda: daemon.states().keys() == {"uncertain@example.org", "held@example.org"})
    assert len(relay.mails) == 4
    logged = [(event["action"], event["rows"]) for event in daemon.events("web", user="ann")]
    assert logged == [("retry", "1"), ("hold", "1"), ("release", "1"), ("release", "1")]


def test_delete_asks_first_and_says_what_is_at_stake(daemon, ids, get):
    question = get(f"/mail/{ids['held']}").press("Delete")
    assert "never sent" in question.text
    assert "held@example.org" in question.text
    assert "About held" in question.follow("Cancel").text
    assert daemon.rows(id=ids["held"])
    assert "deleted" in question.press("Delete").text
    assert daemon.rows(id=ids["held"]) == []


def test_a_stale_release_button_does_not_send_mail_that_has_become_uncertain(daemon, get):
    row_id = hold_one(daemon, "uncertain")
    stale = get(f"/mail/{row_id}")
    daemon.run("release", row_id)
    daemon.wait_for_event("uncertain")
    assert "second copy" in stale.press("Release").text
    assert daemon.states() == {"uncertain@example.org": "uncertain"}


def test_a_bad_address_is_explained_and_can_be_corrected(daemon, ids, get):
    page = get(f"/mail/{ids['failed']}")
    refusal = page.press("Resend", address="ann at example.org")
    assert refusal.status == 400
    assert "ann at example.org" in refusal.text
    assert daemon.states()["failed@example.org"] == "failed"
    refusal.follow("Back").press("Resend", address="ann@example.org")
    daemon.wait_for_event("sent", to="ann@example.org")


def test_a_double_click_on_resend_makes_one_copy(daemon, relay, ids, get):
    page = get(f"/mail/{ids['sent']}")
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: page.press("Resend"), range(4)))
    assert len({(answer.status, answer.path) for answer in answers}) == 1
    daemon.wait_for(lambda: "sent@example.org" not in daemon.states())
    assert relay.recipients == ["sent@example.org"] * 2


def test_a_second_click_does_not_release_mail_that_is_uncertain_again(daemon, relay, ids, get):
    relay.fault("dot", b"not a reply\r\n")
    question = get(f"/mail/{ids['uncertain']}").press("Release")
    question.press("Release")
    daemon.wait_for_event("uncertain", count=2)
    assert question.press("Release").status == 200
    assert daemon.states()["uncertain@example.org"] == "uncertain"
    assert len(daemon.events("web", action="release")) == 1


def test_a_bulk_action_changes_only_the_rows_that_it_counted(daemon, get):
    for number in range(60):  # More than a page.
        hold_one(daemon, f"counted{number}")
    hold_one(daemon, "other", subject="Invoice")
    question = get("/search", q="Offer").press("Delete")
    assert "Delete 60 mails?" in question.text
    hold_one(daemon, "newcomer")
    question.press("Delete", q="", state="held", id="61")
    assert daemon.states().keys() == {"other@example.org", "newcomer@example.org"}
    assert daemon.wait_for_event("web", action="delete")["rows"] == "60"


def test_a_counted_row_that_has_since_been_sent_or_become_uncertain_is_left_alone(daemon, relay, get):
    moved = [hold_one(daemon, name) for name in ("sent", "uncertain")]
    hold_one(daemon, "held")
    question = get("/search", q="Offer").press("Release")
    daemon.run("release", *moved)
    daemon.wait_for(lambda: daemon.states() == {"uncertain@example.org": "uncertain", "held@example.org": "held"})
    question.press("Release")
    daemon.wait_for(lambda: daemon.states() == {"uncertain@example.org": "uncertain"})
    assert relay.recipients == ["sent@example.org", "held@example.org"]


@pytest.mark.parametrize(("action", "count"), [("Retry", 2), ("Hold", 3), ("Release", 1), ("Delete", 4)])
def test_a_bulk_action_passes_over_sent_and_uncertain_mail(daemon, ids, get, action, count):
    def untouchable():
        return daemon.rows(state="uncertain") + daemon.sql("select * from email_history where id = ?", ids["sent"])

    before, question = untouchable(), get("/search", q="About").press(action)
    assert f"{action} {count} mail" in question.text
    question.press(action)
    assert daemon.wait_for_event("web", action=action.lower())["rows"] == str(count)
    assert untouchable() == before


def test_uncertain_mail_is_released_in_bulk_once_that_state_is_chosen(daemon, ids, get):
    assert get("/search", state="sent").buttons == {}
    question = get("/search", state="uncertain").press("Release")
    assert "second copy" in question.text
    question.press("Release")
    daemon.wait_for_event("sent", id=ids["uncertain"])
    assert daemon.states()["held@example.org"] == "held"
