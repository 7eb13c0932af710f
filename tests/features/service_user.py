"""Running the program as a user other than root. The users are bare numbers: this host gains no accounts."""

import subprocess

from harness.daemon import PROGRAM, patched

SERVICE = 61011
STRANGER = 61012


def running_as(uid):
    """Libraries are imported first, as Python and the virtual environment may be out of that user's reach."""
    return patched(f"""
        import cryptography.hazmat.backends.openssl, encodings.idna, encodings.utf_8_sig, os
        for name in dir(mailqueued):
            getattr(mailqueued, name)  # Resolves a lazy import.
        os.setgroups([])
        os.setgid({uid})
        os.setuid({uid})
    """)


def run_as_root(daemon, *arguments, **options):
    command, environment = [*PROGRAM, *arguments], daemon.environment()
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def may(uid, permission, path):
    """`permission` is an option of test(1), such as -r."""
    assert path.exists()
    return subprocess.run(["test", permission, path], user=uid, group=uid, extra_groups=[]).returncode == 0
