"""Maps the three source folders into the `shoal` namespace.

Users' projects often have `agents/` and `envs/` folders of their own, so nothing is installed
under those bare names. All other metadata is in pyproject.toml.
"""

from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).parent
FOLDERS = ("blocks", "envs", "agents")

setup(
    package_dir={f"shoal.{folder}": folder for folder in FOLDERS},
    packages=[
        ".".join(("shoal", *marker.parent.relative_to(ROOT).parts))
        for folder in FOLDERS
        for marker in sorted((ROOT / folder).rglob("__init__.py"))
    ],
    package_data={"": ["py.typed", "templates/*.html", "*.toml"]},
)
