"""Postfix, tuned for the benchmark. Its fsyncs and its log stay on."""

from pathlib import Path

from harness.daemon import clean_environment
from harness.postfix import Postfix

from .clients import Command

TUNING = {
    "in_flow_delay": 0,
    "smtpd_peername_lookup": "no",
    # Keep relay connections, and the processes themselves, from one mail and one run to the next.
    "smtp_connection_cache_destinations": "static:all",
    "smtp_connection_cache_time_limit": "90s",
    "connection_cache_ttl_limit": "90s",
    "max_use": 1_000_000,
    # Never split or refuse a mail.
    "default_destination_recipient_limit": 1000,
    "message_size_limit": 40_000_000,
    "qmgr_message_recipient_limit": 200_000,
    "default_recipient_limit": 200_000,
    # Skip work that a plain relay does not need.
    "disable_mime_input_processing": "yes",
    "local_header_rewrite_clients": "",
    "smtputf8_enable": "no",
}


def tuned_postfix(sink, connections, env=None):
    concurrency = {"initial_destination_concurrency": connections, "default_destination_concurrency_limit": connections}
    return Postfix(sink.port, TUNING | concurrency | security(sink), env=env)


def security(sink):
    """Verified TLS and a login, where the sink wants them."""
    settings = {}
    if sink.certificate:
        settings |= {
            "smtp_tls_security_level": "secure",
            "smtp_tls_secure_cert_match": "localhost",
            "smtp_tls_CAfile": sink.certificate.ca_file,
            "smtp_tls_connection_reuse": "yes",  # Without it, each mail has a connection of its own.
        }
    if sink.login:
        settings |= {
            "smtp_sasl_auth_enable": "yes",
            "smtp_sasl_security_options": "noanonymous",
            "smtp_sasl_password_maps": f"static:{':'.join(sink.login)}",
        }
    return settings


def sendmail_of(postfix):
    path = Path(postfix.run("postconf", "-h", "sendmail_path").strip())
    if b"postdrop" not in path.read_bytes():
        raise RuntimeError(f"{path} is not Postfix's")
    return Command(path, clean_environment() | {"MAIL_CONFIG": str(postfix.config_folder)})
