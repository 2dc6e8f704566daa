"""Time the training steps that `gpu.py --write` exported, on a machine that has JAX and no TensorFlow.

    python stablehlo.py DIRECTORY

Each step gets its batch from the host and its weights from the previous step. The run fails unless the losses are
within LOSS_TOLERANCE of the CPU's. They can't be equal, because dropout draws different random numbers.
"""

import json
import re
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import jax
import jax.extend
import numpy as np

TIMED_STEP_COUNT = 200  # in each round
ROUND_COUNT = 3
LOSS_TOLERANCE = 0.005  # relative


def parse_output_aliases(program_text: str) -> dict[int, int]:
    """Map the argument index of each variable that the step updates to the index of the output with its new value."""
    aliases = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", program_text)
    return {int(argument_index): int(output_index) for argument_index, output_index in aliases}


def measure_step(mlir_file: Path) -> dict[str, Any]:
    program_text = mlir_file.read_text()
    metadata = json.loads(mlir_file.with_suffix(".json").read_text())
    device = jax.devices()[0]
    with np.load(mlir_file.with_suffix(".npz")) as archive:
        arrays = [archive[f"arr_{index}"] for index in range(len(archive.files))]
    input_count = metadata["inputs"]
    batches = list(zip(*arrays[:input_count], strict=True))
    captured_values = dict(enumerate(jax.device_put(arrays[input_count:]), input_count))  # by argument index
    output_aliases = parse_output_aliases(program_text)
    # TensorFlow emits one op that StableHLO lacks. A conversion to the same type is equivalent.
    program_text = program_text.replace("mhlo.copy", "stablehlo.convert")
    start_time = time.perf_counter()
    executable = jax.extend.backend.get_backend().compile_and_load(program_text, [device])
    compile_seconds = time.perf_counter() - start_time

    def run_step(batch: tuple[np.ndarray, ...]) -> jax.Array:
        """Dispatch one step, and return its loss without waiting for it."""
        outputs = executable.execute([*jax.device_put(batch), *captured_values.values()])
        for argument_index, output_index in output_aliases.items():
            captured_values[argument_index] = outputs[output_index]
        return outputs[0]

    initial_losses = [float(run_step(batch)) for batch in batches]
    np.testing.assert_allclose(initial_losses, metadata["cpu_losses"], rtol=LOSS_TOLERANCE)
    step_seconds_by_round = []
    for _ in range(ROUND_COUNT):
        start_time = time.perf_counter()
        losses = [run_step(batch) for batch in islice(cycle(batches), TIMED_STEP_COUNT)]
        final_loss = float(losses[-1])  # waits for the device
        step_seconds_by_round.append((time.perf_counter() - start_time) / TIMED_STEP_COUNT)
    assert final_loss < initial_losses[0], f"The loss didn't decrease: from {initial_losses[0]} to {final_loss}."
    step_seconds = np.median(step_seconds_by_round)
    relative_errors = np.abs(np.divide(initial_losses, metadata["cpu_losses"]) - 1)
    return {
        "step": mlir_file.stem,
        "device": device.device_kind,
        "step_ms": round(1000 * step_seconds, 2),
        "steps": metadata["steps"],
        "epoch_s": round(metadata["steps"] * step_seconds, 2),
        "batching_s": round(metadata["batching_s"], 1),
        "compile_s": round(compile_seconds, 1),
        "loss_gap": round(np.max(relative_errors), 4),
    }


def main() -> None:
    jax.config.update("jax_enable_x64", True)  # some inputs are int64
    for mlir_file in sorted(Path(sys.argv[1]).glob("*.mlir")):
        print(json.dumps(measure_step(mlir_file)), flush=True)


if __name__ == "__main__":
    main()
