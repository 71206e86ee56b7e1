"""The files in deploy/ agree with the product. No test builds or starts a container."""

import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from dotenv import dotenv_values

from perdure.cli.app import app
from perdure.home import Home, setting_variables
from perdure.settings.loading import load_settings
from perdure.temporal import attributes
from perdure.temporal.embedded import server_config

ROOT = Path(__file__).parent.parent
DEPLOY = ROOT / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
PASSWORD = "0123456789abcdef"


@pytest.fixture(scope="module")
def services():
    """With the passwords filled in, and the other variables at their defaults."""
    text = re.sub(r"\$\{\w+:\?.*?\}", PASSWORD, (DEPLOY / "compose.yaml").read_text())
    return yaml.safe_load(re.sub(r"\$\{\w+:-(.*?)\}", r"\1", text))["services"]


@pytest.fixture
def ours(services):
    return {name: service for name, service in services.items() if "build" in service}


def test_each_container_has_settings_that_load_and_a_home_of_its_own(tmp_path, services, ours):
    image = dict(pair.split("=") for pair in re.search("^ENV (.*)", DOCKERFILE, re.MULTILINE)[1].split())
    example = dotenv_values(DEPLOY / ".env.example")
    commands = {command.callback.__name__ for command in app.registered_commands}
    for name, service in ours.items():
        settings = load_settings(Home(tmp_path), setting_variables(image | example | service["environment"]))
        assert PASSWORD in settings.secrets() and set(service["command"]) <= commands
        assert settings.temporal == services["temporal-namespace"]["environment"]
        assert service["volumes"] == [f"{name}:{image['PERDURE_HOME']}"] and service["hostname"] == name
        assert int(service["stop_grace_period"].removesuffix("s")) > settings.drain_seconds
    assert services["gateway"]["ports"][0].endswith(f":{settings.port}") and settings.host == "0.0.0.0"


def test_nothing_is_open_or_privileged_by_default(services, ours):
    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert published.keys() == {"gateway", "temporal-ui"}
    assert all(port.startswith("127.0.0.1:") for ports in published.values() for port in ports)
    assert not any(service.keys() & {"privileged", "cap_add"} for service in services.values())
    assert all(service["cap_drop"] == ["ALL"] for service in ours.values())
    assert not any(dotenv_values(DEPLOY / ".env.example").values())
    assert not re.search(r"PASSWORD:?-", (DEPLOY / "compose.yaml").read_text())
    rules = json.loads((DEPLOY / "seccomp.json").read_text())["syscalls"]
    needed = {"clone", "clone3", "unshare", "setns", "mount", "umount2", "pivot_root", "memfd_create"}
    assert not needed & {name for rule in rules for name in rule["names"]}


def test_temporal_is_set_up_as_the_embedded_server_is(services):
    embedded, script = server_config(), (DEPLOY / "set-up-temporal.sh").read_text()
    dynamic = yaml.safe_load((DEPLOY / "dynamic-config.yaml").read_text())
    for_one_connection = "history.visibilityProcessorSchedulerWorkerCount"
    wanted = {key: value for key, value in embedded.dynamic_config.items() if key != for_one_connection}
    assert dynamic == {key: [{"value": value}] for key, value in wanted.items()}
    [version] = {services[name]["image"].split(":")[1] for name in ("temporal", "temporal-schema")}
    assert version.startswith(f"{embedded.server_version}.")
    assert f"--retention {embedded.retention_days}d" in script
    for text in (script, (ROOT / "docs/deploying.md").read_text()):
        assert [key.name for key in attributes.ALL if key.name not in text] == []
    subprocess.run(["sh", "-n"], input=script, text=True, check=True)


def test_the_build_is_given_all_that_it_needs(services):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (
        set(re.search("ARG EXTRAS=(.*)", DOCKERFILE)[1].split(",")) <= project["optional-dependencies"].keys()
    )
    given = re.findall("^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    links = [file.resolve() for file in (ROOT / "perdure").rglob("*") if file.is_symlink()]
    linked = [os.path.relpath(file, ROOT.resolve()) for file in links]
    assert {"perdure", "pyproject.toml", "constraints.txt", project["readme"], *linked} <= set(given)
    mounted = [each.split(":")[0] for service in services.values() for each in service.get("volumes", ())]
    assert all((DEPLOY / each).is_file() for each in mounted if each.startswith("./"))
