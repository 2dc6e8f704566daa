"""`facetrec compile`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from facetrec.cli.app import ConfigFile, app, convert_write_errors, suppress_library_output
from facetrec.console import console
from facetrec.errors import InputError


@app.command("compile")
def compile_pipeline(
    config_file: ConfigFile,
    image: Annotated[str, typer.Option(help="The container image that runs every step, built from the Dockerfile.")],
    output: Annotated[Path, typer.Option(help="A .yaml or .json file.")],
) -> None:
    """Write the pipeline as a Kubeflow Pipelines v2 spec."""
    import yaml

    from facetrec.config.config import Config
    from facetrec.store.overwrite_check import check_output_is_not_input

    config = Config.load(config_file)
    secrets = config.kubeflow.secrets
    check_output_is_not_input(output, config, config_file)
    if output.suffix not in (".yaml", ".yml", ".json"):
        raise InputError(f"--output must end in .yaml or .json; received {output}.")
    if not image:
        raise InputError("--image can't be empty.")
    if secrets and output.suffix == ".json":
        raise InputError(
            f"`kubeflow.secrets` needs a second YAML document, so --output must end in .yaml; received {output}."
        )

    with suppress_library_output():
        from facetrec.pipeline.kubeflow.compiler import build_platform_spec, compile_spec

    spec = compile_spec(config, image)
    documents = [spec, build_platform_spec(spec, secrets)] if secrets else [spec]
    text = json.dumps(spec, indent=2, sort_keys=True) if output.suffix == ".json" else yaml.dump_all(documents)
    with convert_write_errors(output):
        output.write_text(text)
    console.print(f"Wrote {output}. Every step must be able to reach {config.root} and the config's files.")
