"""Time stock CsvExampleGen, StatisticsGen, SchemaGen and Transform on events or reviews, with one record for each row.

    python stock_tfx.py FILE.csv

It has the settings that make facetrec's own steps fast: one process, statistics from sketches, and a Transform that
only analyses. Its only text normalisation is lower-casing.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import tensorflow as tf
import tensorflow_data_validation as tfdv
import tensorflow_transform as tft
from tfx import v1 as tfx


@tf.autograph.experimental.do_not_convert
def preprocessing_fn(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    tokens: dict[str, tf.Tensor] = {name: inputs[name] for name in ("item", "behavior") if name in inputs}
    if "review" in inputs:
        tokens |= {"user": inputs["user"], "review": tf.strings.split(tf.strings.lower(inputs["review"][:, 0]))}
    return {name: tft.compute_and_apply_vocabulary(values) for name, values in tokens.items()}


def create_pipeline(csv_file: Path, root: str) -> tfx.dsl.Pipeline:
    input_config = tfx.proto.Input(splits=[tfx.proto.Input.Split(name="rows", pattern=csv_file.name)])
    example_gen = tfx.components.CsvExampleGen(input_base=str(csv_file.parent), input_config=input_config)
    stats_options = tfdv.StatsOptions(experimental_use_sketch_based_topk_uniques=True)
    statistics_gen = tfx.components.StatisticsGen(examples=example_gen.outputs["examples"], stats_options=stats_options)
    schema_gen = tfx.components.SchemaGen(statistics=statistics_gen.outputs["statistics"])
    transform = tfx.components.Transform(
        examples=example_gen.outputs["examples"],
        schema=schema_gen.outputs["schema"],
        preprocessing_fn="stock_tfx.preprocessing_fn",
        materialize=False,
        disable_analyzer_cache=True,
        disable_statistics=True,
    )
    return tfx.dsl.Pipeline(
        pipeline_name="stock",
        pipeline_root=root,
        components=[example_gen, statistics_gen, schema_gen, transform],
        metadata_connection_config=tfx.orchestration.metadata.sqlite_metadata_connection_config(f"{root}/db.sqlite"),
        beam_pipeline_args=[
            "--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner",
            "--sdk_container_image=unused",
        ],
    )


def main() -> None:
    csv_file = Path(sys.argv[1])
    with tempfile.TemporaryDirectory(dir=csv_file.parent) as root:
        start_time = time.perf_counter()
        tfx.orchestration.LocalDagRunner().run(create_pipeline(csv_file, root))
        print(json.dumps({"seconds": time.perf_counter() - start_time}))


if __name__ == "__main__":
    main()
