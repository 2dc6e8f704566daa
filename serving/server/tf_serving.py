"""Config files and flags for TF Serving's `tensorflow_model_server`."""

import os
from pathlib import Path

from facetrec.store.layout import RootLayout
from facetrec.store.registry.model_config import ServedModel, write_model_config

EXECUTABLE_NAME = "tensorflow_model_server"

# TF Serving pads a tensor with copies of its first element, so batching is only correct for clients whose lists start
# with padding, as those of `Client` do.
BATCHING_CONFIG_TEMPLATE = """\
max_batch_size {{ value: 256 }}
batch_timeout_micros {{ value: 1000 }}
max_enqueued_batches {{ value: 64 }}
num_batch_threads {{ value: {thread_count} }}
pad_variable_length_inputs: true
"""

# Without Grappler, which would take most of a version's load time, in the first call of each signature.
SESSION_CONFIG = """\
graph_options {
  optimizer_options { opt_level: L0 }
  rewrite_options { disable_meta_optimizer: true }
}
"""

# Loads are serial by default. In a bucket, a load fails until the version's upload has ended, so it is retried often.
LOAD_FLAGS = ("--num_load_threads=4", "--load_retry_interval_micros=10000000", "--max_num_load_retries=60")


def write_config_files(
    layout: RootLayout, model_names: list[str], output_directory: Path, enable_batching: bool
) -> list[str]:
    """Write the model, batching and session configs into `output_directory`, and return the server's flags."""
    model_config_file = output_directory / "models.config"
    served_models = [ServedModel(name, str(layout.get_serving_directory(name))) for name in model_names]
    write_model_config(model_config_file, served_models)
    batching_config_file = output_directory / "batching.config"
    batching_config_file.write_text(BATCHING_CONFIG_TEMPLATE.format(thread_count=os.cpu_count() or 1))
    session_config_file = output_directory / "session.config"
    session_config_file.write_text(SESSION_CONFIG)

    flags = [
        f"--model_config_file={model_config_file}",
        f"--tensorflow_session_config_file={session_config_file}",
        *LOAD_FLAGS,
        f"--enable_batching={str(enable_batching).lower()}",
    ]
    if enable_batching:
        flags.append(f"--batching_parameters_file={batching_config_file}")
    return flags
