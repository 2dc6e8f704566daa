"""The config's `kubeflow` section: the resources and environment that a compiled spec requests from the cluster."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator

from facetrec.config.strict import StrictModel

VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_CREDENTIAL_VARIABLES = {"AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "FSSPEC_S3_SECRET", "FSSPEC_S3_TOKEN"}


class ResourceSettings(StrictModel):
    """A container's resources. The cluster's default applies to each that is None."""

    cpus: PositiveFloat | None = None
    memory_gb: PositiveFloat | None = None
    gpus: NonNegativeInt | None = None
    gpu_type: str | None = None


class KubeflowSettings(ResourceSettings):
    """The resources of each training container, overrides by step, and environment variables."""

    cpus: PositiveFloat = 4
    memory_gb: PositiveFloat = 16
    gpus: NonNegativeInt = 0
    gpu_type: str = "nvidia.com/gpu"
    # By step name: `ExampleGen` for every model's step, or `maint_ExampleGen` for one model's.
    steps: dict[str, ResourceSettings] = Field(default_factory=dict)
    env: dict[VariableName, str] = Field(default_factory=dict)
    # By Kubernetes secret: for each environment variable, the secret's key that holds its value.
    secrets: dict[str, dict[VariableName, str]] = Field(default_factory=dict)

    @field_validator("env")
    @classmethod
    def _reject_credentials(cls, env: dict[str, str]) -> dict[str, str]:
        credential_names = _CREDENTIAL_VARIABLES.intersection(env)
        if credential_names:
            raise ValueError(f"the spec would expose {min(credential_names)}, so take it from `kubeflow.secrets`")
        return env
