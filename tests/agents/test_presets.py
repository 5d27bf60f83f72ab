from shoal.agents import presets
from shoal.agents.experiment.storage import migrations


def test_impalas_atari_clipping_is_the_papers_40_for_the_summed_loss():
    preset = presets.lookup("impala", "envpool:Pong-v5", "atari")
    assert preset["max_grad_norm"] * preset["num_envs"] * preset["unroll_length"] == 40


def test_a_search_of_version_1_keeps_the_support_that_it_began_with():
    saved = {"format_version": 1, "arguments": {"agent": "rainbow", "tuned": {"n_step": 10}}}
    assert migrations.search(saved)["arguments"]["defaults"] == {
        "precision": "float32",
        "min_value": -100,
        "max_value": 100,
    }
