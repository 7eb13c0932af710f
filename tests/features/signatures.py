"""Two DKIM verifiers, dkimpy and OpenDKIM. Both take their public keys from here, and neither asks DNS."""

import base64
import re
import subprocess

import dkim
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

SELECTOR = "mail"
VALID = {"dkimpy": True, "opendkim": True}
INVALID = {"dkimpy": False, "opendkim": False}


def pem_of(key, form=serialization.PrivateFormat.PKCS8, password=None):
    lock = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, form, lock)


def record_of(key):
    public = key.public_key().public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return f"v=DKIM1; k=rsa; p={base64.b64encode(public).decode()}"


def signatures_of(message):
    """The tags of each DKIM-Signature field, from the top, without white space."""
    head = message.partition(b"\r\n\r\n")[0].decode("latin-1")
    values = (re.sub(r"\s", "", value) for value in re.findall(r"(?im)^DKIM-Signature:(.*(?:\n[ \t].*)*)", head))
    return [dict(tag.split("=", 1) for tag in value.split(";") if tag) for value in values]


def sign_with(daemon, *tables):
    """Put [[dkim]] tables in the daemon's config file."""
    daemon.config["dkim"] = list(tables)
    daemon.configure()
    return daemon


class Verifiers:
    """`records` is {DNS name, without its last dot: text of the TXT record}."""

    def __init__(self, folder, records):
        self.folder = folder
        self.records = records
        (folder / "records").write_text("".join(f"{name} {text}\n" for name, text in records.items()))
        (folder / "opendkim.conf").write_text(f"Mode v\nTestPublicKeys {folder / 'records'}\n")

    def verdicts(self, message):
        """Whether each verifier accepts the topmost signature."""
        return {"dkimpy": self.dkimpy_accepts(message), "opendkim": "succeeded" in self.opendkim_says(message)}

    def dkimpy_accepts(self, message, index=0):
        def look_up(name, timeout):
            return self.records.get(name.decode().rstrip("."), "").encode()

        try:
            return dkim.DKIM(message).verify(index, dnsfunc=look_up)
        except dkim.DKIMException:
            return False

    def opendkim_says(self, message):
        (self.folder / "message").write_bytes(message)
        command = ["opendkim", "-x", "opendkim.conf", "-t", "message"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, errors="replace", timeout=60)
        return done.stdout + done.stderr

    def assert_signed(self, mail, domain="example.com"):
        __tracebackhide__ = True
        assert [tags["d"] for tags in signatures_of(mail.data)[:1]] == [domain], mail.data[:3000]
        assert self.verdicts(mail.data) == VALID, (self.opendkim_says(mail.data), mail.data[:3000])


class Keys(Verifiers):
    """A key file for each domain, and verifiers that know them."""

    def __init__(self, folder, domains):
        self.private = {domain: rsa.generate_private_key(65537, 2048) for domain in domains}
        super().__init__(
            folder, {f"{SELECTOR}._domainkey.{each}": record_of(key) for each, key in self.private.items()}
        )
        for domain, key in self.private.items():
            (folder / f"{domain}.pem").write_bytes(pem_of(key))

    def table(self, domain="example.com", **overrides):
        return {"domain": domain, "selector": SELECTOR, "key_file": self.folder / f"{domain}.pem"} | overrides
