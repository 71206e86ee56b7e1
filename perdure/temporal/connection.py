"""A client for the embedded server or an outside one, with the namespace made ready."""

import asyncio
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Self

from google.protobuf.duration_pb2 import Duration
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.namespace.v1 import NamespaceConfig
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest, ListSearchAttributesRequest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, UpdateNamespaceRequest
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.envconfig import ClientConfigProfile, ClientConnectConfig
from temporalio.service import RPCError, RPCStatusCode, TLSConfig

from perdure.errors import PerdureError, SettingsError, UnavailableError
from perdure.temporal import attributes
from perdure.temporal.embedded import EmbeddedServer

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 15

RPC_TIMEOUT = timedelta(seconds=5)

_CREDENTIALS = "check TEMPORAL_NAMESPACE, and TEMPORAL_API_KEY or the client certificate"
# A failure to connect comes from the SDK's core as text alone. These are the ones that a setting can cure.
_MISTAKES = {
    "code: (Unauthenticated|PermissionDenied)": f"it refuses the credentials: {_CREDENTIALS}",
    "UnknownIssuer|BadSignature": "its certificate is not trusted: check TEMPORAL_TLS_SERVER_CA_CERT_PATH",
    "NotValidForName": "its certificate is for another name: check TEMPORAL_TLS_SERVER_NAME",
    r"InvalidCertificate\((Expired|NotValidYet)": "its certificate is out of date, or the clock is wrong",
    "InvalidContentType": "it does not speak TLS: set TEMPORAL_TLS=false if that is meant",
    "KeyMismatch": "the client key is not the client certificate's",
    "PrivateKeyParseError": "the client key is not an unencrypted key in PEM form",
    "NoCertificatesPresented|CertificateParseError": "a certificate is not in PEM form",
    "both client cert and private key": "a client certificate and its key must be set together",
    r"AlertReceived\((\w*Certificate\w*|UnknownCA)": "it wants a client certificate that it trusts",
}


@dataclass
class TemporalConnection:
    client: Client
    store_id: str
    has_search_attributes: bool = False

    @property
    def task_queue(self) -> str:
        """Named after the store, so that workers of two stores never take each other's work."""
        return f"perdure-{self.store_id}"

    def queue_of_host(self, host: str) -> str:
        """A session's whole workflow runs there, so that every step is dispatched eagerly."""
        return f"{self.task_queue}@{host}"

    def queue_of(self, channel: str | None) -> str:
        """Only the process that holds a channel's connection polls its queue."""
        return f"{self.task_queue}-{channel}" if channel else self.task_queue

    @classmethod
    async def open(cls, variables: Mapping[str, str], embedded: EmbeddedServer | None, store_id: str) -> Self:
        if embedded:
            config = ClientConnectConfig(target_host=embedded.address, namespace=embedded.config.namespace)
        else:
            config = _outside_config(variables)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                client = await Client.connect(**config, data_converter=pydantic_data_converter)
        except (RuntimeError, ValueError, TimeoutError) as error:
            raise _explain(" ".join(str(error).split()), config) from None
        connection = cls(client, store_id)
        await connection.prepare_namespace(embedded)
        return connection

    async def prepare_namespace(self, embedded: EmbeddedServer | None) -> None:
        namespace, service = self.client.namespace, self.client.workflow_service
        try:
            described = await service.describe_namespace(
                DescribeNamespaceRequest(namespace=namespace), retry=True
            )
            # An outside server's retention is its operator's business.
            if embedded:
                retention = Duration(seconds=embedded.config.retention_days * 86_400)
                if described.config.workflow_execution_retention_ttl != retention:
                    config = NamespaceConfig(workflow_execution_retention_ttl=retention)
                    await service.update_namespace(
                        UpdateNamespaceRequest(namespace=namespace, config=config), retry=True
                    )
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                raise SettingsError(
                    f"Temporal has no namespace {namespace!r}: check TEMPORAL_NAMESPACE."
                ) from None
            if error.status in (RPCStatusCode.UNAUTHENTICATED, RPCStatusCode.PERMISSION_DENIED):
                raise SettingsError(
                    f"Temporal refuses access to the namespace {namespace!r}: {_CREDENTIALS}."
                ) from None
            raise UnavailableError(f"Temporal refused the connection ({error.message}).") from None
        self.has_search_attributes = await self._register_search_attributes()

    async def is_healthy(self) -> bool:
        """Not by gRPC's health service, which Temporal Cloud refuses to a namespace's key."""
        request = DescribeNamespaceRequest(namespace=self.client.namespace)
        try:
            await self.client.workflow_service.describe_namespace(request, timeout=timedelta(seconds=2))
        except RPCError as error:
            return error.status == RPCStatusCode.RESOURCE_EXHAUSTED  # A rate limit is an answer too.
        return True

    async def _register_search_attributes(self) -> bool:
        namespace, operator = self.client.namespace, self.client.operator_service
        try:
            known = await operator.list_search_attributes(
                ListSearchAttributesRequest(namespace=namespace), retry=True
            )
            keyword = IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD
            if missing := {
                key.name: keyword for key in attributes.ALL if key.name not in known.custom_attributes
            }:
                request = AddSearchAttributesRequest(namespace=namespace, search_attributes=missing)
                await operator.add_search_attributes(request, retry=True)
        except RPCError as error:
            if error.status != RPCStatusCode.ALREADY_EXISTS and not await self._can_filter_by_attributes():
                logger.warning(
                    "Runs will have no search attributes, since Temporal did not register them (%s). "
                    "Add %s to the namespace with the type Keyword, and restart.",
                    error.message.rstrip("."),
                    ", ".join(key.name for key in attributes.ALL),
                )
                return False
        return True

    async def _can_filter_by_attributes(self) -> bool:
        """Finds those that were added by hand, as on Temporal Cloud, which has no operator service."""
        query = " AND ".join(f"{key.name} = '-'" for key in attributes.ALL)
        try:
            await self.client.count_workflows(query, rpc_timeout=RPC_TIMEOUT)
        except RPCError:
            return False
        return True


def _outside_config(variables: Mapping[str, str]) -> ClientConnectConfig:
    # A key that was read from a file often ends in a line break, and the SDK then sends no key at all.
    variables = {name: value.strip() for name, value in variables.items()}
    try:
        return ClientConfigProfile.load(
            disable_file=True, override_env_vars=variables
        ).to_client_connect_config()
    except OSError as error:
        # Without the value, which may be the key itself where its path was meant.
        names = [name for name, value in variables.items() if Path(value) == Path(error.filename or "")]
        name = " or ".join(names) or "a TEMPORAL_TLS_* setting"
        raise SettingsError(f"Cannot read the file that {name} names: {error.strerror}.") from None
    except (RuntimeError, ValueError) as error:
        raise SettingsError(f"The TEMPORAL_* settings are not valid ({error}).") from None


def _explain(failure: str, config: ClientConnectConfig) -> PerdureError:
    address, tls = config["target_host"], config.get("tls")
    for sign, mistake in _MISTAKES.items():
        if re.search(sign, failure):
            return SettingsError(f"Cannot use Temporal at {address}, since {mistake}.")
    # A server that dislikes the handshake often just hangs up, as one that is going down does.
    if "error after connection" in failure and "transport::Error" in failure:
        if not tls:
            guess = "want TLS: set TEMPORAL_TLS=true, an API key or a client certificate"
        elif isinstance(tls, TLSConfig) and tls.client_cert:
            guess = "not trust the client certificate, or find it expired"
        else:
            guess = "want a client certificate"
        return UnavailableError(f"Temporal at {address} closed the connection. It may {guess}.")
    return UnavailableError(f"Cannot reach Temporal at {address} ({failure[:300] or 'timed out'}).")
