"""The shop API's Compose and Kubernetes files, checked against the command line and against each other."""

from pathlib import Path

import typer
import yaml

from facetrec.cli import app
from facetrec.serving.shop.api.middleware import API_KEY_VARIABLE

DEPLOY_DIRECTORY = Path(__file__).parents[3] / "deploy"


def parse_options(command_line):
    command_name, *arguments = command_line
    return typer.main.get_command(app).commands[command_name].make_context("serve", arguments).params


def load_documents(file_name):
    return list(yaml.safe_load_all((DEPLOY_DIRECTORY / file_name).read_text()))


def test_compose_starts_the_api_on_its_published_port_with_a_key():
    (compose,) = load_documents("compose.yaml")
    services = compose["services"]
    options = parse_options(services["shop"]["command"])
    assert services["shop"]["ports"] == [f"127.0.0.1:8080:{options['shop_port']}"]
    assert options["model_url"] == "http://serving:8501"
    assert "serving" in services
    assert API_KEY_VARIABLE in services["shop"]["environment"]


def test_kubernetes_starts_the_api_in_front_of_the_model_service():
    deployment, service = load_documents("kubernetes-shop.yaml")
    (model_service,) = (document for document in load_documents("kubernetes.yaml") if document["kind"] == "Service")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    options = parse_options(container["args"])
    model_ports = {port["name"]: port["port"] for port in model_service["spec"]["ports"]}
    assert options["model_url"] == f"http://{model_service['metadata']['name']}:{model_ports['rest']}"
    assert options["shop_port"] == container["ports"][0]["containerPort"] == service["spec"]["ports"][0]["port"]
    assert service["spec"]["selector"] == deployment["spec"]["template"]["metadata"]["labels"]
    assert API_KEY_VARIABLE in [variable["name"] for variable in container["env"]]
