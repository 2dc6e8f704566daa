from pathlib import Path

from setuptools import find_packages, setup

# TFX 1.21's wheels need glibc 2.39, so the systems that ship an older Python stay on TFX 1.16.
TFX_1_16_MARKER = "python_version < '3.12'"
TFX_1_21_MARKER = "python_version >= '3.12'"
STACKS = {
    TFX_1_16_MARKER: [
        "tfx[kfp]==1.16.0",
        "tensorflow~=2.16.2",
        "tensorflow-transform~=1.16.0",
        "tensorflow-serving-api~=2.16.1",
        "apache-beam[gcp]==2.59.0",
        "setuptools<80",
    ],
    TFX_1_21_MARKER: [
        "tfx==1.21.0",
        "tensorflow~=2.21.0",
        "tensorflow-transform~=1.21.0",
        "tensorflow-serving-api>=2.19",
        "apache-beam[gcp]>=2.68",
        "kfp<2.17",
    ],
}
COMMON = [
    "tensorflow-recommenders==0.7.7",
    "tf-keras",
    "tensorboard",
    "aiohttp",
    "defusedxml",
    "fastapi",
    "fastapi-offline",
    "filelock",
    "gcsfs",
    "httptools",
    "jinja2",
    "matplotlib",
    "numpy",
    "openpyxl",
    "orjson",
    "pandas",
    "prometheus-client",
    "pyarrow",
    "pydantic>=2",
    "pyyaml",
    "redis",
    "rich",
    "scikit-learn",
    "scipy",
    "starlette>=1.6",
    "typer",
    "universal-pathlib",
    "urllib3",
    "uvicorn",
]
S3 = ["s3fs"]
DEVELOPMENT = [
    "hypothesis",
    "import-linter",
    "mypy",
    "pystemmer",
    "playwright",
    "pytest",
    "pytest-xdist",
    "ruff",
    "schemathesis",
    "types-pyyaml",
]

# These directories sit at the top of the repository and install as facetrec.pipeline and so on.
DIRECTORIES = ["pipeline", "components", "serving", "models"]
nested_packages = find_packages(
    include=[pattern for directory in DIRECTORIES for pattern in (directory, f"{directory}.*")]
)

setup(
    name="facetrec",
    version="0.1.0",
    description="A TFX pipeline from a shop's events, reviews and catalogue to served recommenders",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11,<3.14",
    packages=find_packages(include=["facetrec", "facetrec.*"]) + [f"facetrec.{name}" for name in nested_packages],
    package_dir={"facetrec": "facetrec"} | {f"facetrec.{directory}": directory for directory in DIRECTORIES},
    package_data={"": ["py.typed", "*.yaml", "*.txt", "*.jinja"]},
    install_requires=COMMON + [f"{name}; {marker}" for marker, names in STACKS.items() for name in names],
    extras_require={"gpu": ["tensorflow[and-cuda]"], "s3": S3, "dev": DEVELOPMENT + S3},
    entry_points={"console_scripts": ["facetrec = facetrec.cli:main"]},
)
