import ast
import graphlib
import subprocess
import sys
from pathlib import Path

from shoal.agents import experiment

ROOT = Path(__file__).parents[1]
SOURCES = sorted(
    p for folder in ("blocks", "envs", "agents") for p in (ROOT / folder).rglob("*.py")
)
EXPERIMENT = "shoal.agents.experiment"
LAYERS = (
    "common",
    "config",
    "storage",
    "runners",
    "results",
    "training",
    "tuning",
    "reporting",
    "studies",
)
BELOW = ("shoal.agents.presets", "shoal.envs", "shoal.blocks")
# The first prefix that a module has says what it may import, besides that part itself.
MAY_IMPORT = {
    "shoal.agents.bin": (EXPERIMENT, "shoal.blocks.errors"),
    **{
        f"{EXPERIMENT}.{layer}": (*(f"{EXPERIMENT}.{above}" for above in LAYERS[:i]), *BELOW)
        for i, layer in enumerate(LAYERS)
    },
    EXPERIMENT: BELOW,
    "shoal.agents.presets": ("shoal.blocks.errors",),
    "shoal.agents.": ("shoal.blocks",),
    "shoal.envs": ("shoal.blocks",),
    "shoal.blocks": (),
}


def module_name(path):
    return ".".join(("shoal", *path.relative_to(ROOT).with_suffix("").parts))


def imports(path):
    """The dotted names that a file imports, in functions and for type checkers too."""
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


def test_no_modules_import_one_another_in_a_cycle():
    modules = {module_name(path).removesuffix(".__init__"): path for path in SOURCES}
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(path)}
        for module, path in modules.items()
    }
    assert modules.keys() <= set(graphlib.TopologicalSorter(graph).static_order())


def test_every_module_of_experiment_is_in_a_layer_and_no_folder_has_more_than_ten():
    folder = ROOT / "agents/experiment"
    assert {p.relative_to(folder).parts[0] for p in folder.rglob("*.py")} == {
        *LAYERS,
        "__init__.py",
    }
    for marker in folder.rglob("__init__.py"):
        assert len({*marker.parent.glob("*.py")} - {marker}) <= 10, marker.parent


def test_the_binaries_use_only_the_public_api():
    used = []
    for path in (ROOT / "agents/bin").glob("*.py"):
        used += [
            name.removeprefix(f"{EXPERIMENT}.")
            for name in imports(path)
            if f"{EXPERIMENT}." in name
        ]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "experiment":
                used.append(node.attr)
    assert {"train", "search", "load"} <= set(used) <= set(experiment.__all__)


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
