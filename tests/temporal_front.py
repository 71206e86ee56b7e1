"""A strict TLS front for a Temporal server, after Temporal Cloud's table of namespace permissions.

One port wants a bearer key and another a client certificate. Neither serves the operator service, the
health service or changes to a namespace. It is a process of its own, since gRPC does not survive a fork.
"""

import asyncio
import ipaddress
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

KEY = "cloud-key-0123456789"
SERVER_NAME = "front.test"

_SERVED = "/temporal.api.workflowservice.v1.WorkflowService/"
_WITHHELD = {"RegisterNamespace", "UpdateNamespace", "ListNamespaces", "GetClusterInfo"}


def _issue(folder, name, issuer=None, *, days=1):
    """Writes NAME.pem and NAME.key. With no issuer it is an authority."""
    key, subject = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={name}")
    signer, signer_name = issuer or (key, subject)
    names = [x509.DNSName(SERVER_NAME), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    certificate = (
        x509.CertificateBuilder(signer_name, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - timedelta(days=2))
        .not_valid_after(datetime.now(UTC) + timedelta(days=days))
        .add_extension(x509.BasicConstraints(ca=issuer is None, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .sign(signer, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / f"{name}.key").write_bytes(private)
    return key, subject


@contextmanager
def front(folder, upstream):
    """Yields the addresses for a key and for a certificate. The key that it takes is in the file `key`."""
    authority = _issue(folder, "ca")
    for name, days in [("server", 1), ("client", 1), ("expired", -1)]:
        _issue(folder, name, authority, days=days)
    _issue(folder, "stranger", _issue(folder, "other-ca"))
    (folder / "key").write_text(KEY)
    command = [sys.executable, "-P", __file__, folder, upstream]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()
        finally:
            process.kill()


async def _serve(folder, upstream):
    import grpc

    channel = grpc.aio.insecure_channel(upstream, [("grpc.enable_http_proxy", 0)])

    class Relay(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.unary_unary_rpc_method_handler(partial(relay, details.method))

    async def relay(method, request, context):
        headers, name = dict(context.invocation_metadata()), method.removeprefix(_SERVED)
        if not context.peer_identities():
            if headers.get("authorization") != f"Bearer {(folder / 'key').read_text()}":
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Request unauthorized.")
            if "temporal-namespace" not in headers and name != "GetSystemInfo":  # It routes by that.
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, "Request unauthorized.")
        if name == method or name in _WITHHELD:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "Request unauthorized.")
        passed = [(key, value) for key, value in headers.items() if key.startswith(("client-", "temporal-"))]
        try:
            return await channel.unary_unary(method)(
                request, metadata=passed, timeout=context.time_remaining()
            )
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details(), tuple(error.trailing_metadata()))

    server = grpc.aio.server(handlers=[Relay()])
    own = [((folder / "server.key").read_bytes(), (folder / "server.pem").read_bytes())]
    kinds = (
        grpc.ssl_server_credentials(own),
        grpc.ssl_server_credentials(own, (folder / "ca.pem").read_bytes(), True),
    )
    ports = [server.add_secure_port("127.0.0.1:0", kind) for kind in kinds]
    await server.start()
    print(*(f"127.0.0.1:{port}" for port in ports), flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1]), sys.argv[2]))
