"""An outside Temporal server behind TLS, with an API key or a client certificate."""

import asyncio
import secrets

import pytest
from google.protobuf.duration_pb2 import Duration
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.client import Client

from perdure.errors import PerdureError
from perdure.temporal import attributes
from perdure.temporal.connection import TemporalConnection
from perdure.testing import call
from tests.harness import Install, wait_for
from tests.temporal_front import KEY, SERVER_NAME, front

pytestmark = pytest.mark.xdist_group("tls")

CA, CERT, CERT_KEY = (f"TEMPORAL_TLS_{name}_PATH" for name in ("SERVER_CA_CERT", "CLIENT_CERT", "CLIENT_KEY"))


class Cloud:
    def __init__(self, folder, upstream, for_key, for_certificate):
        self.folder, self.upstream = folder, upstream
        trust = {CA: f"{folder}/ca.pem"}
        self.variables = {
            "key": trust | {"TEMPORAL_ADDRESS": for_key, "TEMPORAL_API_KEY": f"{KEY}\n"},
            "certificate": trust
            | {"TEMPORAL_ADDRESS": for_certificate, "TEMPORAL_TLS_SERVER_NAME": SERVER_NAME}
            | {CERT: f"{folder}/client.pem", CERT_KEY: f"{folder}/client.key"},
        }

    def behind_the_front(self, action, namespace="default"):
        async def run():
            return await action(await Client.connect(self.upstream, namespace=namespace))

        return asyncio.run(run())

    def new_namespace(self, keys):
        """As its owner would make it in the console."""
        name = f"agent-{secrets.token_hex(4)}.a1b2c"
        new = RegisterNamespaceRequest(
            namespace=name, workflow_execution_retention_period=Duration(seconds=86_400)
        )
        self.behind_the_front(lambda client: client.workflow_service.register_namespace(new))
        kinds = {key.name: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD for key in keys}
        added = AddSearchAttributesRequest(namespace=name, search_attributes=kinds)
        self.behind_the_front(lambda client: client.operator_service.add_search_attributes(added))
        return name


@pytest.fixture(scope="module")
def cloud(tmp_path_factory, temporal_address):
    with front(folder := tmp_path_factory.mktemp("front"), temporal_address) as addresses:
        yield Cloud(folder, temporal_address, *addresses)


def connect(variables):
    return asyncio.run(TemporalConnection.open(variables, None, "store"))


@pytest.mark.parametrize("way", ["key", pytest.param("certificate", marks=pytest.mark.long)])
def test_a_turn_runs_with_search_attributes_that_were_added_by_hand(tmp_path, cloud, way):
    namespace = cloud.new_namespace(attributes.ALL)
    variables = cloud.variables[way] | {"TEMPORAL_NAMESPACE": namespace}
    wait_for(lambda: connect(variables).has_search_attributes, "the server's cache of namespaces")
    with Install(tmp_path, **variables) as agent:
        agent.serve()
        secret = KEY if way == "key" else (cloud.folder / "client.key").read_text()
        (agent.workspace / "copied").write_text(secret)
        [shown] = agent.play(call("read_file", path="copied"))
        assert "[secret:masked]" in shown and max(secret.split(), key=len) not in shown
        assert agent.get("/health") == {"status": "ok"}
        owners = "PerdureUser = 'owner'"
        wait_for(lambda: cloud.behind_the_front(lambda c: c.count_workflows(owners), namespace).count)


def test_with_a_search_attribute_missing_it_runs_without_and_says_what_to_add(cloud, caplog):
    namespace = {"TEMPORAL_NAMESPACE": cloud.new_namespace(attributes.ALL[:2])}
    assert not connect(cloud.variables["certificate"] | namespace).has_search_attributes
    assert "Add PerdureChannel, PerdureUser, PerdureState" in caplog.text


def test_a_revoked_key_is_not_healthy(cloud):
    async def before_and_after():
        connection = await TemporalConnection.open(cloud.variables["key"], None, "store")
        before = await connection.is_healthy()
        (cloud.folder / "key").write_text("another")
        return before, await connection.is_healthy()

    try:
        assert asyncio.run(before_and_after()) == (True, False)
    finally:
        (cloud.folder / "key").write_text(KEY)


@pytest.mark.parametrize(
    ("way", "changes", "told"),
    [
        ("key", {"TEMPORAL_API_KEY": "wrong-secret"}, "refuses the credentials"),
        ("key", {"TEMPORAL_API_KEY": None, CA: None}, "may want TLS"),
        ("key", {CA: None}, "not trusted"),
        ("key", {"TEMPORAL_TLS_SERVER_NAME": "other.test"}, "for another name"),
        ("key", {"TEMPORAL_ADDRESS": "{upstream}"}, "does not speak TLS"),
        ("certificate", {CERT: None, CERT_KEY: None}, "want a client certificate"),
        ("certificate", {CERT: "{folder}/stranger.pem", CERT_KEY: "{folder}/stranger.key"}, "not trust"),
        ("certificate", {CERT: "{folder}/expired.pem", CERT_KEY: "{folder}/expired.key"}, "expired"),
        ("certificate", {CERT_KEY: "{folder}/stranger.key"}, "not the client certificate's"),
        ("certificate", {CERT_KEY: None}, "set together"),
        ("certificate", {CERT_KEY: "{folder}/key"}, "not an unencrypted key"),
        ("certificate", {CERT: "{folder}/key"}, "not in PEM form"),
        ("certificate", {CERT_KEY: "-----BEGIN PRIVATE KEY-----\nsecret"}, f"file that {CERT_KEY} names"),
    ],
)
def test_a_wrong_key_or_certificate_is_explained_and_not_shown(cloud, way, changes, told):
    variables = {n: v.format(**vars(cloud)) for n, v in (cloud.variables[way] | changes).items() if v}
    with pytest.raises(PerdureError, match=told) as raised:
        connect(variables)
    assert "secret" not in str(raised.value) and KEY not in str(raised.value)
