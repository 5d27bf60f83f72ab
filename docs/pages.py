"""MkDocs hooks that check the docstrings, and add the README, examples, presets and API pages."""

import json
import re
from pathlib import Path
from typing import Any

import docstrings
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
# Links are written to work in the repository, and are turned into the site's here.
_LINKS = {
    r"docs/": "",
    r"(?:\.\./)?README\.md": "index.md",
    r"(?:\.\./)?BUILD\.md": "build.md",
    r"(?:\.\./)?CHANGELOG\.md": "changelog.md",
    r"(?:\.\./)?examples/(\w+)\.\w+": r"examples/\1.md",
    r"\.\./agents/presets": "presets.md",
}


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _listing(title: str, language: str, code: str) -> str:
    return f"{title}\n\n```{language}\n{code.rstrip()}\n```\n"


def _examples() -> dict[str, str]:
    pages = {
        f"examples/{path.stem}.md": _listing(f"# {path.name}", "python", _text(path))
        for path in sorted((ROOT / "examples").glob("*.py"))
    }
    cells = json.loads(_text(ROOT / "examples" / "tour.ipynb"))["cells"]
    sources = ((cell["cell_type"], "".join(cell["source"])) for cell in cells)
    tour = (_listing("", "python", text) if kind == "code" else text for kind, text in sources)
    return {"examples/tour.md": "\n\n".join(tour)} | pages


def _api() -> dict[str, str]:
    pages = {}
    for folder in ("blocks", "envs", "agents"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            if re.search("^__all__ =", _text(path), re.M):
                parts = path.relative_to(ROOT).with_suffix("").parts
                name = ".".join(parts).removesuffix(".__init__")
                pages[f"api/{name}.md"] = f"# {name}\n\n::: shoal.{name}\n"
    return pages


def _others() -> dict[str, str]:
    presets = sorted((ROOT / "agents" / "presets").glob("*.toml"))
    listings = (_listing(f"## {path.stem}", "toml", _text(path)) for path in presets)
    return {
        "index.md": _text(ROOT / "README.md"),
        "build.md": _text(ROOT / "BUILD.md"),
        "changelog.md": _text(ROOT / "CHANGELOG.md"),
        "presets.md": "\n".join(["# Presets\n", *listings]),
    }


def on_config(config: Any) -> None:
    config.nav += [{"Examples": [*_examples(), "presets.md"]}, {"API": ["api.md", *_api()]}]


def on_pre_build(**_: Any) -> None:
    if problems := docstrings.check():
        raise PluginError("\n".join(["Some docstrings are incomplete:", *problems]))


def on_files(files: Any, config: Any) -> None:
    for name, content in (_others() | _examples() | _api()).items():
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown: str, **_: Any) -> str:
    for old, new in _LINKS.items():
        markdown = re.sub(rf"(?<=\]\(){old}", new, markdown)
    return markdown
