import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = sorted(
    p for folder in ("blocks", "envs", "agents") for p in (ROOT / folder).rglob("*.py")
)
# The first prefix that a module has says what it may import, besides that part itself.
MAY_IMPORT = {
    "shoal.agents.bin": ("shoal.agents.experiment", "shoal.blocks.errors"),
    "shoal.agents.experiment": ("shoal.agents.presets", "shoal.envs", "shoal.blocks"),
    "shoal.agents.presets": (),
    "shoal.agents.": ("shoal.blocks",),
    "shoal.envs": ("shoal.blocks",),
    "shoal.blocks": (),
}


def module_name(path):
    return ".".join(("shoal", *path.relative_to(ROOT).with_suffix("").parts))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    wrong = []
    for path in SOURCES:
        part = next(prefix for prefix in MAY_IMPORT if module_name(path).startswith(prefix))
        allowed = MAY_IMPORT[part] + (() if part.endswith(".") else (part,))
        for name in imports(path):
            if name.startswith("shoal") and not name.startswith(allowed):
                wrong.append(f"{module_name(path)} imports {name}")
            if name.startswith("absl") and part != "shoal.agents.bin":
                wrong.append(f"{module_name(path)} defines flags")
    assert not wrong


def test_importing_changes_no_jax_setting_and_starts_no_backend():
    # These import a suite, and are imported only when one of its envs is asked for.
    ours = [p for p in SOURCES if p.parent.name not in ("gymnax", "jumanji")]
    names = [module_name(p).removesuffix(".__init__") for p in ours]
    program = f"""if True:
        import importlib, jax
        before = dict(jax.config.values)
        for name in {names}:
            importlib.import_module(name)
        assert before.items() <= jax.config.values.items()
        jax.config.update("jax_num_cpu_devices", 3)
        print(jax.device_count("cpu"))"""
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"3"
