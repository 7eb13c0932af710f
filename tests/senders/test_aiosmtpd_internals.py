"""The private names of aiosmtpd and asyncio that Session relies on. Run these first when changing either's version."""

import ast
import asyncio
import contextlib
import functools
import inspect
import socket
import textwrap

import aiosmtpd.smtp

import mailqueued

RELIED_ON = {
    "_buffer",  # of the reader
    "_create_session",
    "_drain_helper",
    "_handler_coroutine",
    "_reader",
    "_reset_timeout",
    "_smtp_methods",
    "_timeout_handle",
    "_transport",  # of the reader
}


def private_names(*kinds):
    names = set()
    for kind in kinds:
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
        names |= {node.attr for node in nodes if isinstance(node, ast.Attribute)} | set(vars(kind))
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def test_the_session_shares_just_these_private_names_with_its_base_classes():
    """One more is a clash or a new reliance. One fewer may be an override that nothing calls any longer."""
    streams = (asyncio.StreamReaderProtocol, asyncio.streams.FlowControlMixin, asyncio.StreamReader)
    assert private_names(mailqueued.Session) & private_names(aiosmtpd.smtp.SMTP, *streams) == RELIED_ON


@contextlib.asynccontextmanager
async def greeted(kind=aiosmtpd.smtp.SMTP):
    """A plain aiosmtpd server, and a function that sends it bytes and returns the next reply line."""
    near, far = socket.socketpair()
    server = kind(None, hostname="server.test")
    transport, _ = await asyncio.get_running_loop().connect_accepted_socket(lambda: server, far)
    reader, writer = await asyncio.open_connection(sock=near)

    async def say(data=b""):
        writer.write(data)
        return await reader.readline()

    with contextlib.closing(writer), contextlib.closing(transport):
        async with asyncio.timeout(30):
            await say()
            yield server, say


def in_loop(test):
    return functools.wraps(test)(lambda: asyncio.run(test()))


@in_loop
async def test_a_command_comes_from_the_table_and_what_follows_it_waits_in_the_readers_buffer():
    async with greeted() as (server, say):

        async def added(argument):
            await server.push(f"250 {argument} {server._reader._buffer.decode()}")

        server._smtp_methods["HOST:"] = added
        assert await say(b"Host: name\r\nunread") == b"250 name unread\r\n"
        assert server._reader._transport is server.transport


@in_loop
async def test_each_command_resets_the_timeout():
    class Server(aiosmtpd.smtp.SMTP):
        resets = 0

        def _reset_timeout(self, duration=None):
            self.resets += 1
            super()._reset_timeout(duration)

    async with greeted(Server) as (server, say):
        before = server.resets
        await say(b"NOOP\r\n")
        assert server.resets == before + 1


@in_loop
async def test_a_new_session_has_no_greeting_or_login():
    async with greeted() as (server, say):
        await say(b"HELO client.test\r\n")
        fresh = server._create_session()
        assert (server.session.host_name, fresh.host_name, bool(fresh.authenticated)) == ("client.test", None, False)


@in_loop
async def test_cancelling_the_handler_closes_the_connection_and_that_cancels_the_timer():
    async with greeted() as (server, say):
        server._handler_coroutine.cancel()
        assert await say() == b""
        assert server._timeout_handle.cancelled()


@in_loop
async def test_the_drain_helper_waits_while_writing_is_paused():
    async with greeted() as (server, _):
        server.pause_writing()
        draining = asyncio.ensure_future(server._drain_helper())
        await asyncio.sleep(0)
        assert not draining.done()
        server.resume_writing()
        await draining


@in_loop
async def test_commands_and_mechanisms_are_found_through_dir():
    class Server(aiosmtpd.smtp.SMTP):
        def __dir__(self):
            return ["smtp_NOOP", "auth_PLAIN"]

    async with greeted(Server) as (server, _):
        assert (list(server._smtp_methods), list(server._auth_methods)) == (["NOOP"], ["PLAIN"])
