"""The base class of all config sections."""

from pydantic import BaseModel, ConfigDict


class StrictModel(BaseModel):
    """A pydantic model that rejects unknown keys, and accepts a number for a string, as in YAML's `target: 5`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
