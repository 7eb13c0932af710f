"""Mail that comes out of a mailbox: with an mbox line above it, or with Resent- fields (RFC 5322 3.6.6)."""

import pytest
from senders.ways import HEAD, text_of

DATE = "Resent-Date: Mon, 4 Jan 2027 11:00:00 +0000\n"
OLD_BLOCK = (
    f"Resent-From: first@example.com\n{DATE}Resent-To: old-resent@example.net\nResent-Cc: old-copy@example.net\n"
)
ORIGINAL = "From: author@example.com\nTo: old@example.net\nCc: old-cc@example.net\nBcc: old-bcc@example.net\n\nHi\n"
HOP = "Received: from a by b; Mon, 4 Jan 2027 11:00:00 +0000\n"


@pytest.mark.parametrize(
    "line",
    [
        b"From a@example.com\n",
        b"From a@example.com Mon Jan  4 10:00:00 2027\n",
        b"From a@example.com  Mon Jan  4 10:00:00 +0100 2027 remote from host\r\n",
        b"From MAILER-DAEMON Mon Jan 04 10:00 CET 2027\n",
        b"From - Mon Jan  4 10:00:00 2027\n",
        b"From root\n",
        b"From \n",
        b'From "two words"@example.com 2027-01-04T10:00:00Z\n',
        b"From j\xf6rg@example.com\n",
        b">From a@example.com\n",
        b"From a@example.com\n>From b@example.com\n",
        b"\xef\xbb\xbfFrom a@example.com\n",
    ],
    ids=lambda line: ascii(line[:32]),
)
def test_an_mbox_line_of_any_form_is_set_aside(route, line):
    mail = route.carry(line + HEAD + b"Bcc: secret@example.net\r\nSubject: x\r\n\r\nHi\r\n")
    assert mail.data.endswith(b"\r\n" + HEAD + b"Subject: x\r\n\r\nHi\r\n")
    assert (text_of(mail.message), mail.message.defects) == ("Hi\n", [])
    assert mail.message["X-Mailbox-Line"].startswith(("From", ">From"))
    assert b"secret@" not in mail.data


@pytest.mark.parametrize("field", ["Bcc", "Resent-Bcc"])
def test_an_mbox_line_above_nothing_but_a_blind_copy_does_not_reveal_it(route, way, field):
    assert b"secret@" not in route.carry(f"From a@example.com\n{field}: secret@example.net\n\nHi\n".encode(), way).data


@pytest.mark.parametrize("text", ["From now on backups run at 3.\nThanks\n", "From the log\nerror: disk full\n"])
def test_plain_text_that_begins_with_from_stays_text(route, way, text):
    assert text_of(route.carry(text.replace("\n", "\r\n").encode(), way).message) == text


def test_a_from_field_with_space_before_its_colon_is_not_an_mbox_line(route, way):
    mail = route.carry(b"From : author@example.com\r\nSubject: x\r\n\r\nHi\r\n", way)
    assert b"\r\nFrom : author@example.com\r\n" in mail.data


def test_t_reads_the_recipients_and_sender_below_an_undated_mbox_line(route):
    to, bcc = route.new_recipient(), route.new_recipient()
    route.daemon.sendmail("-t", input=f"From mbox@example.com\nFrom: a@example.com\nTo: {to}\nBcc: {bcc}\n\nHi\n")
    mail = route.mail_for(to)
    assert (mail.sender, mail.recipients) == ("a@example.com", [to, bcc])


BLOCKS = {
    "only Resent-To": ("Resent-To: {0}\n", 1, "author@example.com"),
    "only Resent-Bcc": ("Resent-From: me@example.com\nResent-Bcc: {0}\n", 1, "me@example.com"),
    "all three": (
        f"Resent-From: Me <me@example.com>\n{DATE}resent-to: {{0}},\n {{1}}\nResent-CC: {{2}}\nResent-Bcc: {{3}}\n",
        4,
        "me@example.com",
    ),
    "above an older block": (f"Resent-From: me@example.com\n{DATE}Resent-To: {{0}}\n{OLD_BLOCK}", 1, "me@example.com"),
    "above a hop and an older block": (
        f"Resent-To: {{0}}\nResent-From: me@example.com\n{HOP}Resent-Cc: old-copy@example.net\n{DATE}",
        1,
        "me@example.com",
    ),
    "Resent-Cc above an older block": (
        f"Resent-From: me@example.com\n{DATE}Resent-Cc: {{0}}\n{OLD_BLOCK}",
        1,
        "me@example.com",
    ),
    "below a hop": (f"{HOP}Resent-From: me@example.com\nResent-To: {{0}}\n", 1, "me@example.com"),
    "below an mbox line": ("From me\nResent-From: me@example.com\nResent-To: {0}\n", 1, "me@example.com"),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_t_takes_the_recipients_and_sender_from_the_newest_resent_block(route, name):
    block, count, sender = BLOCKS[name]
    recipients = [route.new_recipient() for _ in range(count)]
    route.daemon.sendmail("-t", input=block.format(*recipients) + ORIGINAL)
    mail = route.mail_for(recipients[0])
    assert (mail.sender, mail.recipients) == (sender, recipients)
    assert (mail.message["From"], mail.message["To"]) == ("author@example.com", "old@example.net")
    assert b"bcc:" not in mail.data.lower()


def test_a_resent_block_may_stand_at_the_end_of_the_header(route):
    recipient = route.new_recipient()
    route.daemon.sendmail("-t", input=ORIGINAL.replace("\n\n", f"\n{DATE}Resent-To: {recipient}\n\n"))
    assert route.mail_for(recipient).recipients == [recipient]


def test_f_and_the_arguments_still_count_beside_a_resent_block(route):
    first, second = route.new_recipient(), route.new_recipient()
    message = f"Resent-From: me@example.com\nResent-To: {first}\n{ORIGINAL}"
    route.daemon.sendmail("-t", "-f", "flag@example.com", second, input=message)
    mail = route.mail_for(first)
    assert (mail.sender, mail.recipients) == ("flag@example.com", [first, second])


def test_without_t_a_resent_block_adds_no_recipient(route):
    recipient = route.new_recipient()
    route.daemon.sendmail(recipient, input=OLD_BLOCK + ORIGINAL)
    assert route.mail_for(recipient).recipients == [recipient]


@pytest.mark.parametrize("block", [f"Resent-From: me@example.com\n{DATE}", "Resent-To:\n"])
def test_a_resent_block_that_names_nobody_does_not_fall_back_on_the_old_recipients(route, block):
    done = route.daemon.sendmail("-t", input=block + ORIGINAL, check=False)
    assert (done.returncode, "recipients" in done.stderr) == (64, True)
