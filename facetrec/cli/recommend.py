"""`facetrec recommend`."""

import tempfile
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from facetrec.cli import options
from facetrec.cli.app import ConfigFile, ModelName, app, suppress_library_output
from facetrec.console import console

if TYPE_CHECKING:
    from facetrec.config.config import Config


@app.command("recommend")
def recommend_items(
    config_file: ConfigFile,
    user: Annotated[str, typer.Option(help="The user's id.")],
    model: ModelName = None,
    k: options.KOption = 10,
    query_time: options.QueryTimeOption = None,
    exclude: options.ExcludeOption = None,
    block: options.BlockOption = None,
    allow: options.AllowOption = None,
    category: options.CategoryOption = None,
    brand: options.BrandOption = None,
    min_price: options.PriceOption = None,
    max_price: options.PriceOption = None,
    max_per_category: options.MaxPerCategoryOption = None,
    max_per_brand: options.MaxPerBrandOption = None,
) -> None:
    """Show one user's recommendations, with titles and reasons."""
    from upath import UPath

    from facetrec.config.config import Config
    from facetrec.schema.padding import HISTORY_COLUMNS, build_input_array
    from facetrec.serving.batch.inputs import read_user_rows

    config = Config.load(config_file)
    model = config.select_model(model)
    filters = options.FilterArguments(
        exclude, block, allow, category, brand, min_price, max_price, max_per_category, max_per_brand
    )
    request = options.build_request(model, k, filters, query_time)
    user_rows, log_end = read_user_rows(config, model, user)
    user_inputs = {
        name: user_rows[HISTORY_COLUMNS[name]].to_pylist() if name in HISTORY_COLUMNS else user
        for name in request.instance_input_names
    }

    with suppress_library_output(), tempfile.TemporaryDirectory() as temp_directory:
        from facetrec.serving.client.recommender import Recommender
        from facetrec.serving.saved_model.refreshed_model import RefreshedModel

        refreshed_model = RefreshedModel.from_live_version(config, model, request.shared_inputs, UPath(temp_directory))
        if not query_time:
            request = request.with_now(log_end)
        with Recommender(refreshed_model.directory) as recommender:
            outputs = request.predict(
                lambda signature, inputs: recommender.call(signature, refreshed_model.adjust_inputs(inputs)),
                {name: build_input_array(name, [value]) for name, value in user_inputs.items()},
            )

    history_behaviors = user_inputs.get("behaviors", ())
    options.print_skipped_event_count(sum(behavior not in refreshed_model.behaviors for behavior in history_behaviors))
    if not len(user_rows):
        console.print(f"Nothing is known of {user!r}, so these are the recommendations for a new user.")
    is_item = outputs["items"][0] != ""  # the rest is padding
    _print_recommendations(config, {name: values[0][is_item].tolist() for name, values in outputs.items()})


def _print_recommendations(config: "Config", outputs: dict[str, list[Any]]) -> None:
    """Print a table of one user's recommendations. `outputs` has the signature's outputs, without padding."""
    from facetrec.serving.batch.inputs import read_titles
    from facetrec.serving.client.reasons import describe_recommendations

    titles = read_titles(config, outputs["items"] + outputs.get("source_items", []))
    table = Table("rank", "item", "title", "score", "reason", box=None)
    for rank, entry in enumerate(describe_recommendations(outputs, titles), start=1):
        row = [str(rank), entry["item"], entry["title"], f"{entry['score']:.3g}", entry["reason"]]
        table.add_row(*map(_replace_control_characters, row))
    console.print(table)


def _replace_control_characters(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
