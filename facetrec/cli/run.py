"""`facetrec run`, `demo` and `worker`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from facetrec.cli.app import ConfigFile, app
from facetrec.cli.erasure import print_erasure_summary
from facetrec.cli.recommend import recommend_items
from facetrec.console import console
from facetrec.errors import InputError

EXIT_CODE_FAILED = 1
EXIT_CODE_REFUSED = 3

_DEFAULT_DEMO_DIRECTORY = Path("facetrec-demo")


@app.command("run")
def run_pipeline(config_file: ConfigFile) -> None:
    """Train, evaluate and push the config's models. Exits with code 3 if the gate refuses one."""
    import facetrec
    from facetrec.components.report.summary import print_run_summary
    from facetrec.store.layout import RootLayout

    layout = RootLayout(facetrec.Config.load(config_file).root)
    try:
        results = facetrec.run(config_file)
    except InputError:
        raise
    except Exception as error:
        message_lines = str(error).strip().splitlines()
        cause = message_lines[0] if message_lines else type(error).__name__
        typer.echo(f"The run failed: {cause}\nThe next run resumes from here. Details: {layout.log_file}", err=True)
        raise typer.Exit(EXIT_CODE_FAILED) from error
    print_run_summary(results, layout)
    print_erasure_summary(results.config)
    if any(result.status == "refused" for result in results.values()):
        raise typer.Exit(EXIT_CODE_REFUSED)


@app.command("demo")
def run_demo(
    directory: Annotated[Path, typer.Argument(help="For the generated data and its runs.")] = _DEFAULT_DEMO_DIRECTORY,
) -> None:
    """Generate a small shop, train both models on it, and show some recommendations."""
    from facetrec import demo
    from facetrec.config.config import MODEL_SECTIONS

    config_file = directory / "facetrec.yaml"
    has_demo = config_file.is_file() and config_file.read_text() == demo.CONFIG_TEXT
    if not has_demo:
        if directory.exists() and (directory.is_file() or any(directory.iterdir())):
            raise InputError(f"{directory} holds other files; pass an empty or new directory.")
        demo.write_shop(directory)
    console.print(f"A generated shop is in {directory}. Running {config_file}:")
    run_pipeline(config_file)
    for model in MODEL_SECTIONS:
        console.print(f"\n$ facetrec recommend {config_file} --model {model} --user u0001 --k 5")
        recommend_items(config_file, user="u0001", model=model, k=5)
    console.print(f"\nTo browse the shop at http://127.0.0.1:8080:\n$ facetrec serve {config_file} --shop-port 8080")


@app.command("worker")
def run_worker(config_file: ConfigFile) -> None:
    """Join the chief's `facetrec run` as a training worker, with `strategy: multi-worker`."""
    from facetrec.config.config import Config

    config = Config.load(config_file)
    if config.strategy != "multi-worker":
        raise InputError(f"A worker needs `strategy: multi-worker` in the config; received {config.strategy!r}.")
    if "TF_CONFIG" not in os.environ:
        raise InputError("A worker needs the environment variable TF_CONFIG, which is not set.")
    from facetrec.components.train import trainer

    trainer.run_worker(config)
