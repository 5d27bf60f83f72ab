"""Runs each library of a benchmark in a process of its own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
# Compilation is timed with no cache, unless the user has named one for both libraries.
_CACHED = "JAX_COMPILATION_CACHE_DIR" in os.environ
ENVIRONMENT = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": str(_CACHED)}
# This process only reads results, and must leave a GPU's memory to those that it starts.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def parts(usage: str | None, *functions: Callable[..., None]) -> None:
    """Runs the parts that the command line names, or else all. PART:A,B passes it A and B."""
    known = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=usage)
    parser.add_argument("parts", nargs="*", default=list(known))
    chosen = [text.partition(":")[::2] for text in parser.parse_args().parts]
    for unknown in {name for name, _ in chosen} - known.keys():
        parser.error(f"unknown part {unknown!r}; choose from {', '.join(known)}")
    for name, rows in chosen:
        print(f"\n{name}\n", flush=True)
        known[name](*filter(None, rows.split(",")))


def _install(peer: str, *more: str) -> Path:
    """Installs another library in its own environment, if needed, and returns that Python."""
    folder, requirements = HERE.parent / f".venv-{peer}", HERE / f"{peer}-requirements.txt"
    python, ready = folder / "bin" / "python", folder / ".ready"
    stamp = "".join(more) + requirements.read_text()
    if not ready.exists() or ready.read_text() != stamp:
        print(f"Installing {peer} into {folder.name}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [python, "-m", "pip", "install", "--quiet", *more, "-r", requirements]
        subprocess.run(install, check=True)
        ready.write_text(stamp)
    return python


def install_rejax() -> Path:
    """Returns a Python with Rejax and this version of JAX. REJAX_PYTHON overrides it."""
    if given := os.environ.get("REJAX_PYTHON"):
        return Path(given)
    installed = {package.name.replace("_", "-") for package in metadata.distributions()}
    extra = next((f"[cuda{n}]" for n in (13, 12) if f"jax-cuda{n}-plugin" in installed), "")
    return _install("rejax", f"jax{extra}=={metadata.version('jax')}")


def _measure(*command: Any) -> dict[str, float]:
    done = subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, env=ENVIRONMENT)
    return json.loads(done.stdout.splitlines()[-1])


def rejax(task: str, devices: int, **arguments: Any) -> dict[str, float]:
    """Runs peer.py, and returns its measurements."""
    return _measure(install_rejax(), HERE / "peer.py", task, devices, json.dumps(arguments))


def plain_pqn(runs: int, steps: int, settings: dict[str, Any]) -> dict[str, float]:
    """Runs plain_pqn.py, and returns its measurements."""
    return _measure(sys.executable, HERE / "plain_pqn.py", runs, steps, json.dumps(settings))


def sb3(task: str, **arguments: Any) -> dict[str, float]:
    """Runs sb3_peer.py, and returns its measurements."""
    return _measure(_install("sb3"), HERE / "sb3_peer.py", task, json.dumps(arguments))


def shoal_train(out: Path, *flags: str, binary: str = "train") -> int:
    """Runs `shoal-train`, or another binary, and returns its peak resident memory in bytes."""
    command = [sys.executable, "-m", f"shoal.agents.bin.{binary}", f"--out={out}", *flags]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=ENVIRONMENT)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
