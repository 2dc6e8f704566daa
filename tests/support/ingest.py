"""Running ExampleGen on a DataFrame of events."""

import apache_beam as beam

from facetrec import Config
from facetrec.components.ingest.dataset import Dataset
from facetrec.components.ingest.example_gen import generate_examples
from facetrec.reader.beam.options import build_beam_options, unwrap_input_errors


def ingest_events(directory, events, file_name="events.csv", target="buy", **settings):
    """Write `events` to `directory`, which is also the root, and return the Dataset that ExampleGen makes for MAINT."""
    directory.mkdir(exist_ok=True)
    events_file = directory / file_name
    if events_file.suffix == ".parquet":
        events.to_parquet(events_file)
    else:
        events.to_csv(events_file, index=False)
    config = Config(root=str(directory), events={"path": str(events_file), "target": target}, **settings)
    output_uri = str(directory / "examples")
    with unwrap_input_errors():
        generate_examples(beam.Pipeline(argv=build_beam_options(config)), config, "maint", output_uri)
    return Dataset(output_uri)
