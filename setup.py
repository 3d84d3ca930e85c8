"""Packaging. `configs/` and `launch/` install under the `emergent_icl` namespace."""

import pathlib
import re

import setuptools

_ROOT = pathlib.Path(__file__).parent
_VERSION = re.findall(r'__version__ = "(.*)"', (_ROOT / "emergent_icl/__init__.py").read_text())[0]
# TensorFlow only feeds data here. Its smaller CPU build exists for x86-64 Linux and Windows.
_X86 = "(platform_machine == 'x86_64' and sys_platform == 'linux') or sys_platform == 'win32'"
_OTHER = "(platform_machine != 'x86_64' or sys_platform != 'linux') and sys_platform != 'win32'"
_JAX_VERSIONS = ">=0.10"

setuptools.setup(
    name="emergent-icl",
    version=_VERSION,
    description="Study when in-context learning emerges, after Chan et al. 2022.",
    long_description=(_ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=[
        *setuptools.find_packages(include=["emergent_icl", "emergent_icl.*"]),
        "emergent_icl.configs",
        "emergent_icl.launch",
    ],
    package_dir={"emergent_icl.configs": "configs", "emergent_icl.launch": "launch"},
    package_data={
        "emergent_icl": ["weights/*.npz"],
        "emergent_icl.analysis.report": ["*.html"],
        "emergent_icl.launch": ["*.sh", "*.sbatch"],
    },
    install_requires=[
        "absl-py>=1.4",
        "chex>=0.1.90",
        "dm-haiku>=0.0.17",
        "etils[epath,epath-gcs]>=1.12",
        "filelock>=3.15",
        "gcsfs>=2026.12",  # For writes that name the generation they replace.
        "importlib_resources",  # TFDS imports it without declaring it.
        f"jax{_JAX_VERSIONS}",
        "jinja2>=3.1",
        "matplotlib>=3.8",
        "ml-collections>=1.1",
        "ml_dtypes>=0.5",
        "numpy>=2,<2.6",  # TensorFlow 2.22 admits 2.6, then fails to import.
        "optax>=0.2.8",
        "pandas>=2.2",
        "pillow>=11",
        "platformdirs",
        "protobuf>=6.31.1",  # tensorflow-metadata admits older ones, then fails to import.
        "psutil",
        "requests",
        "scipy>=1.13",
        "tensorboard>=2.20",
        "tensorflow-datasets>=4.9.10",
        f"tensorflow-cpu>=2.20; {_X86}",
        f"tensorflow>=2.20; {_OTHER}",
        "tensorstore>=0.1.87",  # Reads the checkpoints of formats 1 to 3.
        "tqdm",
    ],
    extras_require={
        "cuda": [f"jax[cuda13]{_JAX_VERSIONS}"],
        "tpu": [f"jax[tpu]{_JAX_VERSIONS}"],
        "dev": ["ipykernel", "mypy", "nbclient", "nbformat", "pytest", "pytest-xdist", "ruff"],
        "docs": ["mkdocs>=1.6,<2", "mkdocstrings[python]", "pygments"],
    },
    entry_points={"console_scripts": ["emergent-icl = emergent_icl.cli:main"]},
)
