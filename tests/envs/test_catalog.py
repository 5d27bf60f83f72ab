"""Finding an env by its name, and reading its settings."""

import sys
from typing import Optional

import own_envs
import pytest

from shoal import envs
from shoal.blocks.errors import InputError
from shoal.envs import catalog, factories, toy


def test_an_import_is_found_in_the_current_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [path for path in sys.path if path])
    (tmp_path / "local_env.py").write_text("from shoal.envs.toy import counter as make\n")
    assert envs.make("import:local_env.make", length=5).spec.time_limit == 5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gymnax:Cartpole-v0", "Did you mean 'gymnax:CartPole-v1'"),
        ("gymnax:Snake-v1", "Did you mean 'jumanji:Snake-v1'"),
        ("gymnx:CartPole-v1", "Did you mean 'gymnax'"),
        ("import:own_envs.od", "Did you mean 'odd'"),
        ("import:no_such_module.make", "no module 'no_such_module'"),
        ("import:own envs", "import:MODULE.NAME"),
        ("import:math.pi", "must be a Shoal Env"),
    ],
)
def test_a_bad_name_gets_a_suggestion(name, message):
    with pytest.raises(InputError, match=message):
        envs.make(name)


def test_an_env_that_breaks_its_spec_is_refused():
    with pytest.raises(InputError, match="observation has shapes"):
        envs.adapt(own_envs.odd()._replace(spec=own_envs.named().spec))


@pytest.mark.parametrize(
    ("env", "name", "is_anonymous"),
    [
        (lambda: toy.match(), "python:<lambda>", True),
        (own_envs.odd(), "python:<Env>", True),
        (toy.match, "python:match", False),
        ("toy:match", "toy:match", False),
    ],
)
def test_only_an_object_with_no_name_is_anonymous(env, name, is_anonymous):
    assert (catalog.factory(env).name, catalog.is_anonymous(name)) == (name, is_anonymous)


def test_a_constructors_scalar_arguments_are_settings():
    def make(
        size=3,
        speed: float = 1,
        quoted_speed: "float" = 2,
        limit: int | None = None,
        old_style: Optional[str] = None,  # noqa: UP045
        quoted: "Optional[bool]" = None,  # noqa: UP045
        untyped=None,
        sizes: list[int] | None = None,
        unknown: "Viewer | None" = None,  # noqa: F821
        prose: "any viewer" = None,  # noqa: F722
        shape=(2, 2),
    ):
        pass

    found = factories.settable_arguments(make)
    assert found == {"size": 3, "speed": 1, "quoted_speed": 2, "shape": (2, 2)} | dict.fromkeys(
        ("limit", "old_style", "quoted", "untyped")
    )
    assert [type(found[name]) for name in ("size", "speed", "quoted_speed")] == [int, float, float]


@pytest.mark.parametrize("name", ["ALE/Breakout-v5", "envpool:ALE/Breakout-v5"])
def test_an_id_of_ale_gets_one_suggestion(name):
    with pytest.raises(InputError) as error:
        envs.make(name)
    assert str(error.value) == f"Unknown env {name!r}. Did you mean 'envpool:Breakout-v5'?"
