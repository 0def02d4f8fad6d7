"""Downloads through a proxy, and from a host with a private CA. Every server is on loopback."""

import asyncio
import contextlib
import datetime
import ssl

import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from epd_router.media import url_policy
from epd_router.media.url_policy import Proxies
from epd_router.settings import Settings

SIGNED = "/a%2fb?sig=%2B%2f&y="


@pytest.fixture
def certificate(tmp_path):
    """For localhost, and its own CA."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=private"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (file := tmp_path / "ca.pem").write_bytes(signed.public_bytes(pem) + secret)
    return file


@pytest.fixture
async def origin(serve, certificate):
    """Its port, and the Host and path of each request."""
    asked, tls = [], ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate)

    async def image(request):
        asked.append((request.host, request.raw_path))
        return web.Response(body=b"a picture")

    return int((await serve(image, tls)).partition(":")[2]), asked


@pytest.fixture
async def proxy(exits, origin):
    """Its URL, and what it was asked to connect to. Whatever that is, it connects to the origin."""
    tunnels = []

    async def pipe(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def tunnel(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        tunnels.append((head.split()[1], "Basic bWU6c2VjcmV0" in head))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", origin[0])
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    server = await asyncio.start_server(tunnel, "127.0.0.1", 0)
    exits.callback(server.close)
    return f"http://me:secret@127.0.0.1:{server.sockets[0].getsockname()[1]}", tunnels


async def test_a_private_ca_is_trusted_only_when_it_is_named(start, origin, certificate):
    for variables, status in ({}, 422), ({"SSL_CERT_FILE": str(certificate)}, 200):
        stack = await start("decode", media={"allowed_hosts": ["localhost"]}, variables=variables)
        assert (await stack.ask(stack.image(f"https://localhost:{origin[0]}/"))).status == status


@pytest.mark.parametrize("case", ["listed", "exempt", "public", "private"])
async def test_a_proxy_gets_a_listed_name_or_an_address_that_passed_the_guard(
    start, origin, proxy, certificate, monkeypatch, case
):
    (port, asked), (url, tunnels) = origin, proxy
    if case == "public":
        monkeypatch.setattr(url_policy, "is_public", lambda address: address == "127.0.0.1")
    variables = {"HTTPS_PROXY": url, "SSL_CERT_FILE": str(certificate), "no_proxy": "localhost" * (case == "exempt")}
    listed = ["localhost"] if case in ("listed", "exempt") else []
    stack = await start("decode", media={"allowed_hosts": listed}, variables=variables)

    answer = await stack.ask(stack.image(f"https://localhost:{port}{SIGNED}"))

    assert (answer.status, asked) == ((400, []) if case == "private" else (200, [(f"localhost:{port}", SIGNED)]))
    assert tunnels == {"listed": [(f"localhost:{port}", True)], "public": [(f"127.0.0.1:{port}", True)]}.get(case, [])


def test_no_proxy_takes_names_suffixes_ports_and_networks():
    proxies = Proxies({"https_proxy": "proxy.example:3128", "NO_PROXY": ".svc, store.example:9000,10.0.0.0/8,fd00::/8"})
    direct = [("minio.storage.svc", 443), ("store.example", 9000), ("10.1.2.3", 443), ("fd00::1", 443)]
    others = [("svc.example", 443), ("store.example", 443), ("11.0.0.1", 443)]
    assert [target for target in direct + others if proxies.choose("https", *target) is None] == direct
    assert proxies.choose("http", "svc.example", 80) is None
    assert Proxies({"HTTP_PROXY": "proxy.example", "NO_PROXY": "*"}).choose("http", "any.example", 80) is None


@pytest.mark.parametrize("change", [{"HTTPS_PROXY": "socks5://me:secret@proxy.example"}, {"SSL_CERT_FILE": "/absent"}])
async def test_a_bad_variable_is_named_without_its_password(stack, change):
    with pytest.raises(ValueError, match=next(iter(change))) as caught:
        Settings.from_environment(stack.environment | change)
    assert "secret" not in str(caught.value)
