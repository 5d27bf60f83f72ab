import subprocess
import sys

from shoal.envs.deferring import deferred


def test_a_deferred_module_is_imported_when_it_is_first_used(tmp_path, monkeypatch):
    (tmp_path / "slow_part.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    with deferred("slow_part"):
        import slow_part
    assert "slow_part" not in sys.modules
    assert slow_part.ANSWER == 42
    real = sys.modules["slow_part"]
    assert real.__file__.endswith("slow_part.py")
    with deferred("slow_part"):
        import slow_part
    assert slow_part is real is sys.modules.pop("slow_part")


def test_naming_an_agent_and_an_env_waits_for_neither_seaborn_nor_tensorflow_probability():
    program = """if True:
        import sys
        from shoal.agents.experiment import planning
        planning.resolve("ppo", "gymnax:CartPole-v1", None)
        assert not {"seaborn", "tensorflow_probability"} & sys.modules.keys()
        import jax.numpy as jnp, rlax
        print(rlax.softmax().probs(jnp.zeros(4))[0])"""
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"0.25"
