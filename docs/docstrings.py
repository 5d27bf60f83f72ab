"""Checks that the public API is documented. The docs build runs this, and fails if it does.

To check some modules alone: python docs/docstrings.py shoal.envs shoal.blocks.losses
"""

import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import griffe

# `make docs` links the source folders into this one, where they form the `shoal` namespace.
SEARCH_PATH = Path(__file__).resolve().parents[1] / ".typing"

# The main blocks. Each needs an example, in its own docstring or in that of a public member.
NEED_EXAMPLE = tuple(
    f"shoal.blocks.{name}"
    for name in (
        *("distributions", "evaluation", "gradients", "loops", "losses", "minibatches"),
        *("networks", "normalization", "objectives", "optimizers", "parallel", "pbt", "replay"),
        *("replicas", "returns", "rollout", "schedules", "spaces", "supports", "targets"),
        "tree_search",
    )
)
# Each public function of these modules cites a paper, unless the module's docstring does.
# So does every learning rule, which is a module that exports `Hypers` and `make`.
NEED_PAPER = tuple(
    f"shoal.blocks.{name}" for name in ("losses", "pbt", "returns", "targets", "tree_search")
)

_CITATION = re.compile(r'"[^"]+"\s+\([^()]+,\s+\d{4}\)')
_NO_RESULT = ("None", "NoReturn", "Never")
_Kind = griffe.DocstringSectionKind


def _text(obj: griffe.Object) -> str:
    return obj.docstring.value if obj.docstring else ""


def _sections(obj: griffe.Object, *kinds: griffe.DocstringSectionKind) -> list:
    parsed = obj.docstring.parse("google", warnings=False) if obj.docstring else []
    return [section.value for section in parsed if section.kind in kinds]


def _public_modules(module: griffe.Module) -> Iterator[griffe.Module]:
    if module.exports is not None:
        yield module
    for _, member in sorted(module.members.items()):
        if not member.is_alias and member.is_module:
            yield from _public_modules(member)


def _public_objects(module: griffe.Module) -> Iterator[tuple[str, griffe.Object]]:
    """Yields the module's exported functions and classes, and their public methods, by name."""
    for name in map(str, module.exports):
        obj = module.members.get(name)
        if obj is not None and obj.is_alias:
            is_ours = obj.target_path.startswith(f"{module.package.name}.")
            obj = obj.final_target if is_ours else None
        if obj is not None and (obj.is_function or obj.is_class):
            yield f"{module.path}.{name}", obj
        if obj is not None and obj.is_class:
            for method in obj.members.values():
                is_public = not method.name.startswith("_") or method.name == "__call__"
                if is_public and not method.is_alias and method.is_function:
                    yield f"{module.path}.{name}.{method.name}", method


def _argument_problems(function: griffe.Function, *documented_in: griffe.Object) -> Iterator[str]:
    names = [parameter.name for parameter in function.parameters]
    if function.parent.is_class and "staticmethod" not in function.labels:
        names = names[1:]
    documented = [
        parameter.name.lstrip("*")
        for obj in documented_in
        for section in _sections(obj, _Kind.parameters, _Kind.other_parameters)
        for parameter in section
    ]
    if missing := [name for name in names if name not in documented]:
        yield f"Args lacks {', '.join(missing)}"
    if unknown := [name for name in documented if name not in names]:
        yield f"Args has {', '.join(unknown)}, which it does not take"


def _object_problems(obj: griffe.Object) -> Iterator[str]:
    if not _text(obj):
        yield "has no docstring"
    elif obj.is_function:
        yield from _argument_problems(obj, obj)
        if str(obj.returns) not in _NO_RESULT and not _sections(obj, _Kind.returns, _Kind.yields):
            yield "lacks Returns or Yields"
    # A dataclass's constructor is generated, and so has no line number.
    elif (constructor := obj.members.get("__init__")) and constructor.lineno:
        yield from _argument_problems(constructor, obj, constructor)


def problems(
    package: griffe.Module,
    need_example: Collection[str] = NEED_EXAMPLE,
    need_paper: Collection[str] = NEED_PAPER,
) -> Iterator[str]:
    """Finds what the docstrings of a package's public names lack.

    Args:
      package: the package. A name is public if it is in a module's `__all__`.
      need_example: the modules that must have an example.
      need_paper: the modules whose functions must cite a paper.

    Yields:
      A line for each problem, which starts with the name of the module, class or function.
    """
    modules = {module.path: module for module in _public_modules(package)}
    for path in sorted({*need_example, *need_paper} - modules.keys()):
        yield f"{path}: is listed in docs/docstrings.py, but is not a public module"
    no_paper = 'cites no paper, as in: See "Title" (Author et al., 2020)'
    for path, module in modules.items():
        objects = dict(_public_objects(module))
        exports, module_cites = set(map(str, module.exports)), _CITATION.search(_text(module))
        for name in sorted(exports - module.members.keys()):
            yield f"{path}.{name}: is in __all__, but is neither defined nor imported"
        if {"Hypers", "make"} <= exports and not module_cites:
            yield f"{path}: {no_paper}"
        for name, obj in objects.items():
            yield from (f"{name}: {problem}" for problem in _object_problems(obj))
            needs_paper = path in need_paper and obj.is_function and not module_cites
            if needs_paper and not _CITATION.search(_text(obj)):
                yield f"{name}: {no_paper}"
        examples = {n: obj for n, obj in ({path: module} | objects).items() if ">>> " in _text(obj)}
        if path in need_example and not examples:
            yield f"{path}: has no example"
        for name, obj in examples.items():
            if not _sections(obj, _Kind.examples):
                yield f"{name}: its example needs the heading `Examples:`, to be shown as code"


def check(*prefixes: str) -> list[str]:
    """Returns Shoal's problems: all of them, or those in these modules and packages."""
    package = griffe.load("shoal", search_paths=[SEARCH_PATH], allow_inspection=False)
    known = [f"{module.path}." for module in _public_modules(package)]
    wanted = tuple(f"{prefix}." for prefix in prefixes or ["shoal"])
    found = [line for line in problems(package) if line.replace(":", ".").startswith(wanted)]
    empty = [prefix for prefix in wanted if not any(path.startswith(prefix) for path in known)]
    return found + [f"{prefix[:-1]}: holds no public module" for prefix in empty]


if __name__ == "__main__":
    sys.exit("\n".join(check(*sys.argv[1:])) or 0)
