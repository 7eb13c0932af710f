"""What the tests run mailqueued with, and against.

daemon      the real mailqueued process and its commands
relay       a scripted SMTP relay: its settings, faults and records
session     one connection to that relay: the protocol
tokens      a scripted OAuth token endpoint
postfix     a private Postfix instance
prometheus  a real Prometheus
tls         a certificate authority and a server certificate for the above
slow_disk   a delay on each fsync, by LD_PRELOAD
clock       moving the daemon's time on, or setting it wrong
process     a child process with a log file, and waiting for a condition
ports       free loopback ports
web         HTTP GET on loopback
programs    skipping a test that lacks a system program or root

conftest.py wraps these in fixtures. Every server listens on loopback only.
"""
