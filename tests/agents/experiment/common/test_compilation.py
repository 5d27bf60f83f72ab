import os

import jax
import jax.numpy as jnp
import pytest

from shoal.agents.experiment.common import compilation


@pytest.mark.parametrize(
    ("flags", "levels"), [("", (1, 0)), ("--xla_backend_optimization_level=1", (None, None))]
)
def test_xla_takes_our_options_for_a_cpu_unless_the_user_has_set_them(flags, levels, monkeypatch):
    lowered = jax.jit(lambda x: (x * x).sum()).lower(jnp.arange(4.0))
    monkeypatch.setenv("XLA_FLAGS", flags)
    monkeypatch.setattr(compilation, "_options", compilation._options.__wrapped__)
    given, compile_ = [], type(lowered).compile

    def noting(self, options):
        given.append(options)
        return compile_(self, options)

    monkeypatch.setattr(type(lowered), "compile", noting)
    for optimize, level in zip((True, False), levels, strict=True):
        assert compilation.build(lowered, optimize)(jnp.arange(4.0)) == 14
        wanted = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": level}
        wanted = {name: value for name, value in wanted.items() if value is not None}
        assert given[-1] == (wanted if jax.default_backend() == "cpu" else {})


def test_the_cache_takes_only_shoals_programs_and_drops_the_least_recently_used(
    tmp_path, monkeypatch
):
    def lowered(name):
        def program(x):
            return jnp.sin(x)

        program.__name__ = name
        return jax.jit(program).lower(jnp.ones(3))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compilation, "_WORTH_KEEPING_SECONDS", 0.0)
    (tmp_path / "shoal/other").mkdir(parents=True)
    for used, name in enumerate(("oldest", "newer")):
        with (tmp_path / f"shoal/other/{name}-cache").open("wb") as file:
            file.truncate(compilation.MAX_CACHE_BYTES // 2)
        os.utime(file.name, (used, used))
    before = jax.config.values
    compilation.build(lowered("ours"))
    lowered("theirs").compile()
    assert jax.config.values == before
    kept = {path.name.partition("-")[0] for path in tmp_path.glob("shoal/*/*-cache")}
    assert kept == {"jit_ours", "newer"}
