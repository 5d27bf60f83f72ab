from shoal.agents import presets


def test_impalas_atari_clipping_is_the_papers_40_for_the_summed_loss():
    preset = presets.lookup("impala", "envpool:Pong-v5", "atari")
    assert preset["max_grad_norm"] * preset["num_envs"] * preset["unroll_length"] == 40
