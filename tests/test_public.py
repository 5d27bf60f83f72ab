"""What users' programs may rely on. To record an addition: python tests/test_public.py"""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import io
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
RECORD = Path(__file__).with_name("public.txt")


def public_modules():
    for folder in ("blocks", "envs", "agents"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            if re.search("^__all__ =", path.read_text(encoding="utf-8"), re.M):
                name = ".".join(("shoal", *path.relative_to(ROOT).with_suffix("").parts))
                yield importlib.import_module(name.removesuffix(".__init__"))


def signature(fn):
    """Without annotations, whose text differs between versions of Python."""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(fn).parameters.values()]
    return re.sub(r"<function (\S+) at \w+>", r"\1", str(inspect.Signature(bare)))


def class_lines(name, cls):
    if dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"):
        for field in inspect.signature(cls).parameters.values():
            if not field.name.startswith("_"):
                default = "" if field.default is field.empty else f" = {field.default!r}"
                yield f"{name}.{field.name}{re.sub(' at 0x[0-9a-f]+', '', default)}"
    elif "__init__" in vars(cls) and not getattr(cls, "_is_protocol", False):
        yield f"{name}{signature(cls)}"
    for member, value in vars(cls).items():
        if member.startswith("_") and member != "__call__":
            continue
        if isinstance(value, property):
            yield f"{name}.{member}"
        elif inspect.isfunction(value) or isinstance(value, classmethod):
            yield f"{name}.{member}{signature(getattr(cls, member))}"


def surface():
    described = {}
    for module in public_modules():
        for short in sorted(module.__all__):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if inspect.isfunction(value):
                yield f"{name}{signature(value)}"
            elif not (inspect.isclass(value) and value.__module__.startswith("shoal")):
                yield name
            elif described.setdefault(value, name) != name:
                yield f"{name} is {described[value]}"
            else:
                yield name
                yield from class_lines(name, value)
    for binary in ("train", "evaluate", "report", "search"):
        with contextlib.redirect_stdout(io.StringIO()) as help:
            importlib.import_module(f"shoal.agents.bin.{binary}").main(["--help"])
        for flag in re.findall(r"^  (--\S+)", help.getvalue(), re.M):
            yield f"shoal-{binary} {flag}"


def test_the_public_names_signatures_settings_and_flags_are_as_recorded():
    assert [*surface()] == RECORD.read_text(encoding="utf-8").splitlines()


def test_every_public_function_and_class_has_a_docstring():
    named = [getattr(module, name) for module in public_modules() for name in module.__all__]
    ours = [obj for obj in named if inspect.isfunction(obj) or inspect.isclass(obj)]
    ours = [obj for obj in ours if obj.__module__.startswith("shoal")]
    assert len(ours) > 100
    assert not [obj for obj in ours if (obj.__doc__ or "").startswith(f"{obj.__name__}(")]
    assert not [obj for obj in ours if not obj.__doc__]


def test_agents_and_examples_use_only_public_names_so_that_users_can_copy_them():
    public = {module.__name__: module.__all__ for module in public_modules()}
    hidden = []
    for path in (*(ROOT / "agents").glob("*.py"), *(ROOT / "examples").glob("*.py")):
        nodes, modules = [*ast.walk(ast.parse(path.read_text(encoding="utf-8")))], {}
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("shoal"):
                for name in (alias.name for alias in node.names):
                    if f"{node.module}.{name}" in public:
                        modules[name] = public[f"{node.module}.{name}"]
                    elif name not in public.get(node.module, ()):
                        hidden.append(f"{path.name}: {node.module}.{name}")
        for node in nodes:
            owner = getattr(node.value, "id", "") if isinstance(node, ast.Attribute) else ""
            if owner in modules and node.attr not in modules[owner]:
                hidden.append(f"{path.name}: {ast.unparse(node)}")
    assert not hidden


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
