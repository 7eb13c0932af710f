"""8-bit text that is not UTF-8: read as the mail says, and never given a label that is a guess."""

import pytest
from senders.ways import HEAD, below_received, delivered, header_text, submit, text_of

SUBJECTS = [
    ("gbk", "gbk", "扫描文件"),
    ('"GB2312"', "gbk", "朱镕基的文件"),  # Senders name GB2312, and write GBK.
    ("big5", "big5", "掃描文件"),
    ("Shift_JIS", "cp932", "スキャン表①"),
    ("EUC-KR", "euc_kr", "스캔 문서"),
    ("ks_c_5601-1987", "cp949", "스캔 문서"),
    ("koi8-r", "koi8_r", "Отчёт за день"),
    ("windows-1251", "cp1251", "Отчёт за день"),
    ("iso-8859-2", "iso8859_2", "Žluťoučký kůň"),
    ("windows-874", "cp874", "เอกสาร"),
]
KOI8_HTML = '<html><meta charset="koi8-r"><p>Отчёт за день</p></html>\r\n'.encode("koi8_r")


def labelled(label, header):
    return HEAD + header + f"\r\nContent-Type: text/plain; charset={label}\r\n\r\nHi\r\n".encode()


@pytest.mark.parametrize(("label", "codec", "subject"), SUBJECTS, ids=[label for label, _, _ in SUBJECTS])
def test_a_raw_subject_is_read_in_the_charset_that_the_mail_names(any_route, label, codec, subject):
    mail = any_route.carry(labelled(label, f"Subject: {subject}".encode(codec)))
    assert header_text(mail, "Subject") == subject


@pytest.mark.parametrize("way", ["smtp", "sendmail"])
def test_a_gbk_subject_arrives_and_is_listed_as_that_text(daemon, relay, way):
    daemon.run("pause")
    submit(daemon, way, labelled("gbk", "Subject: 扫描文件".encode("gbk")))
    daemon.wait_for_row(subject="扫描文件")
    daemon.run("resume")
    assert header_text(delivered(daemon, relay)[0], "Subject") == "扫描文件"


def test_the_charset_of_a_part_serves_for_the_subject_and_a_file_name(route_7bit, way):
    message = (
        'Subject: 扫描文件\r\nContent-Type: multipart/mixed; boundary="b"\r\n\r\n'
        "--b\r\nContent-Type: text/plain;\r\n charset=gbk\r\n\r\n你好\r\n"
        '--b\r\nContent-Type: application/pdf\r\nContent-Disposition: attachment; filename="扫描.pdf"\r\n\r\n%PDF\r\n'
        "--b--\r\n"
    )
    mail = route_7bit.carry(HEAD + message.encode("gbk"), way)
    text, scan = mail.message.iter_parts()
    assert (header_text(mail, "Subject"), text.get_content(), scan.get_filename()) == ("扫描文件", "你好", "扫描.pdf")


@pytest.mark.parametrize(
    ("label", "name"), [("gbk", "扫描仪"), ("shift_jis", "ソフト表　室")], ids=["GBK", "Shift_JIS"]
)
def test_a_raw_display_name_is_read_in_that_charset_too(route, way, label, name):
    """In Shift_JIS these characters end in the bytes of a backslash and an @."""
    message = labelled(label, f'From: "{name}" <app@example.com>'.encode(label)).partition(b"\r\n")[2]
    mail = route.carry(message, way)
    assert header_text(mail, "From") == f"{name} <app@example.com>"


def test_sendmail_t_finds_the_recipient_behind_a_name_in_that_charset(route):
    recipient = route.new_recipient()
    message = f'To: "予定表" <{recipient}>\nContent-Type: text/plain; charset=shift_jis\n\nHi\n'
    route.daemon.sendmail("-t", input=message.encode("shift_jis"))
    assert route.mail_for(recipient).recipients == [recipient]


def test_a_utf8_subject_is_read_as_that_whatever_the_body_is_in(route_7bit):
    assert header_text(route_7bit.carry(labelled("gbk", "Subject: 扫描文件".encode())), "Subject") == "扫描文件"


def test_a_charset_that_the_text_only_mentions_is_not_used(route):
    message = HEAD + "Subject: Größe\r\n\r\nPlease set charset=koi8-r in the form.\r\n".encode("latin-1")
    assert header_text(route.carry(message), "Subject") == "Größe"


@pytest.mark.parametrize("label", ["no-such-charset", "utf-16", "base64", "rot13", "unicode_escape", "punycode", '""'])
def test_a_charset_that_no_header_can_be_in_is_passed_over(route, label):
    assert header_text(route.carry(labelled(label, "Subject: Größe".encode("latin-1"))), "Subject") == "Größe"


@pytest.mark.parametrize("header", [b"Content-Type: text/html\r\n", b"Content-Type: text/plain\r\n", b""])
def test_text_that_is_not_utf8_and_has_no_label_is_unchanged(route, way, header):
    message = HEAD + header + b"\r\n" + KOI8_HTML
    assert below_received(route.carry(message, way)) == message


@pytest.mark.parametrize("html", [KOI8_HTML, KOI8_HTML[:-2] * 30 + b"\r\n"], ids=["short", "long line"])
def test_encoding_such_text_adds_no_label_either(any_route, way, html):
    message = any_route.carry(HEAD + b"Content-Type: text/html\r\n\r\n" + html, way).message
    assert (message.get_content_charset(), message.get_payload(decode=True)) == (None, html)


def test_a_part_of_such_text_gets_no_label(route_7bit):
    part = b"Content-Type: multipart/mixed; boundary=b\r\n\r\n--b\r\nContent-Type: text/html\r\n\r\n%s\r\n--b--\r\n"
    (html,) = route_7bit.carry(HEAD + part % KOI8_HTML).message.iter_parts()
    assert (html.get_content_charset(), html.get_payload(decode=True)) == (None, KOI8_HTML)


def test_such_text_in_an_sql_row_gets_no_label(any_route):
    recipient = any_route.new_recipient()
    any_route.daemon.insert(to_address=recipient, message=KOI8_HTML, content_type="text/html")
    message = any_route.mail_for(recipient).message
    assert (message.get_content_charset(), message.get_payload(decode=True)) == (None, KOI8_HTML)


def test_the_charset_that_an_sql_row_names_is_kept(route):
    recipient = route.new_recipient()
    text = "Отчёт за день\n"
    route.daemon.insert(to_address=recipient, message=text.encode("koi8_r"), content_type="text/plain; charset=koi8-r")
    assert text_of(route.mail_for(recipient).message) == text
