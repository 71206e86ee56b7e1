"""A client for the embedded server or an outside one, with the namespace made ready."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from google.protobuf.duration_pb2 import Duration
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.namespace.v1 import NamespaceConfig
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest, ListSearchAttributesRequest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, UpdateNamespaceRequest
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.envconfig import ClientConfigProfile, ClientConnectConfig
from temporalio.service import RPCError, RPCStatusCode

from perdure.errors import SettingsError, UnavailableError
from perdure.temporal import attributes
from perdure.temporal.embedded import EmbeddedServer

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 15

RPC_TIMEOUT = timedelta(seconds=5)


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
            cause = " ".join(str(error).split())[:300] or "timed out"
            raise UnavailableError(f"Cannot reach Temporal at {config['target_host']} ({cause}).") from None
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
            raise UnavailableError(f"Temporal refused the connection ({error.message}).") from None
        self.has_search_attributes = await self._register_search_attributes()

    async def is_healthy(self) -> bool:
        try:
            return await self.client.service_client.check_health(timeout=timedelta(seconds=2))
        except RPCError:
            return False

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
            if error.status != RPCStatusCode.ALREADY_EXISTS:
                logger.warning("Runs will have no search attributes: %s", error.message)
                return False
        return True


def _outside_config(variables: Mapping[str, str]) -> ClientConnectConfig:
    try:
        return ClientConfigProfile.load(
            disable_file=True, override_env_vars=variables
        ).to_client_connect_config()
    except (RuntimeError, ValueError, OSError) as error:
        raise SettingsError(f"The TEMPORAL_* settings are not valid ({error}).") from None
