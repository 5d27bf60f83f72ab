import dataclasses

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from dm_env import specs
from weights import random_weights

from shoal.blocks import networks, settings, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.networks import layers, torsos, vision
from shoal.blocks.types import EnvSpec, Observation

KEY = jax.random.key(0)
MIXED = EnvSpec(
    Observation(
        {
            "board": specs.Array((8, 8, 2), np.int8),
            "inner": (specs.Array((), bool), specs.DiscreteArray(3)),
            "pixel": specs.BoundedArray((1,), np.uint8, 0, 255),
        }
    ),
    specs.DiscreteArray(2),
)


def transformed(fn):
    return hk.without_apply_rng(hk.transform(fn))


def test_labels_become_one_hot_and_pixels_fractions():
    features = spaces.zeros(MIXED.observation.features)
    got = networks.encode(MIXED, features | {"inner": (True, 2), "pixel": np.uint8([51])})
    np.testing.assert_allclose(np.hstack([*got["inner"], got["pixel"]]), [1, 0, 0, 1, 0.2])


def test_an_mlp_is_dense_layers_over_all_features():
    net = transformed(lambda x: networks.mlp(x, [1], "relu"))
    params = {"linear": {"w": jnp.array([[1.0], [10.0], [100.0]]), "b": jnp.array([-5.0])}}
    features = {"a": jnp.array([[1, 2], [0, 0]]), "b": jnp.array([True, False])}
    np.testing.assert_allclose(jax.vmap(net.apply, (None, 0))(params, features), [[116], [0]])


@pytest.mark.parametrize(("network", "inputs"), [("mlp", 128 + 5), ("auto", 6 * 6 * 16 + 5)])
def test_a_torso_takes_any_pytree_under_jit_and_vmap(network, inputs):
    net = transformed(lambda x: networks.Torso(MIXED, network, (7,))(Observation(x)))
    features = spaces.zeros(MIXED.observation.features)
    params = random_weights(
        lambda key: jax.vmap(net.init, (0, None))(jax.random.split(key, 3), features)
    )
    assert params["torso/linear"]["w"].shape == (3, inputs, 7)
    assert jax.jit(jax.vmap(net.apply, (0, None)))(params, features).shape == (3, 7)


def assert_same_network(ours, plain, x):
    """Checks that two networks have the same parameters, outputs and gradients."""
    ours, plain = transformed(ours), transformed(plain)
    assert jax.eval_shape(ours.init, KEY, x) == jax.eval_shape(plain.init, KEY, x)
    params = random_weights(plain.init, x)

    def both(net):
        return jax.jit(jax.value_and_grad(lambda p: jnp.sin(net.apply(p, x)).sum()))(params)

    chex.assert_trees_all_close(both(ours), both(plain), rtol=1e-3, atol=1e-4)


def test_a_narrow_dense_layer_is_a_linear_one():
    x = np.float32(np.random.default_rng(1).normal(size=(5, 16)))
    assert_same_network(lambda x: networks.dense(x, 3), lambda x: hk.Linear(3)(x), x)


def test_layer_norm_and_its_first_two_derivatives_are_haikus():
    x = 3 + jax.random.normal(jax.random.key(0), (2, 5))
    weights = {"layer_norm": {"scale": jnp.arange(1.0, 6), "offset": jnp.arange(5.0)}}

    def derivatives(layer):
        def total(x):
            return jnp.sin(hk.transform(layer).apply(weights, None, x)).sum()

        return jax.jit(lambda x: (total(x), jax.grad(total)(x), jax.hessian(total)(x)))(x)

    expected = derivatives(lambda x: hk.LayerNorm(-1, True, True)(x))
    for got, wanted in zip(derivatives(layers.layer_norm), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4)


def test_normalised_convolutions_are_haikus_convolution_and_layer_norm():
    def plain(x):
        with hk.name_scope("torso"):
            for channels in (4, 3):
                x = hk.Conv2D(channels, 3, padding="VALID", name="conv")(x)
                x = jnp.tanh(hk.LayerNorm(-1, create_scale=True, create_offset=True)(x))
            return x.ravel()

    spec = MIXED._replace(observation=Observation(specs.Array((6, 7, 2), np.float32)))
    torso = networks.Torso(spec, "cnn", (), (4, 3), layer_norm=True)
    x = np.float32(np.random.default_rng(1).normal(size=(6, 7, 2)))
    assert_same_network(lambda x: torso(Observation(x)), plain, x)


def exported_for(platform, fn, *inputs):
    return jax.export.export(jax.jit(fn), platforms=[platform])(*inputs).mlir_module()


@pytest.mark.parametrize(
    ("layer", "operation", "platform"),
    [
        (lambda x: networks.Conv(2)(x), "stablehlo.convolution", "cuda"),
        (lambda x: networks.dense(x, 2), "stablehlo.optimization_barrier", "cpu"),
        (lambda x: torsos._CenteredLayerNorm()(x), "stablehlo.concatenate", "cpu"),
    ],
    ids=["convolution", "narrow dense", "layer norm"],
)
def test_an_export_has_the_implementation_of_its_target_platform(layer, operation, platform):
    net, images = transformed(layer), np.ones((2, 4, 4, 12), np.float32)
    params = random_weights(net.init, images[0])

    def loss(params):
        return jax.vmap(net.apply, (None, 0))(params, images).sum()

    for target in ("cpu", "cuda"):
        program = exported_for(target, jax.value_and_grad(loss), params)
        assert (operation in program) == (target == platform)


def test_orthogonal_weights_are_initialised_in_one_batch_except_on_a_cpu():
    net = transformed(lambda: networks.dense(jnp.zeros(4), 4))
    lowered = jax.jit(jax.vmap(net.init)).trace(jax.random.split(KEY, 5)).lower
    for target in ("cpu", "cuda"):
        lines = lowered(lowering_platforms=(target,)).as_text().splitlines()
        (qr,) = (line for line in lines if "geqrf" in line)
        assert ("5x4x4" in qr) == (target == "cuda")


def make_config(**defaults):
    fields = [(name, type(value), value) for name, value in defaults.items()]
    return dataclasses.make_dataclass("Config", fields)()


def test_a_torso_takes_every_setting_of_a_torso_config():
    values = {"network": "cnn", "hidden_sizes": (3,), "conv_channels": (5,), "conv_scale": 2.0}
    values |= {"embedding_size": 6, "num_blocks": 7, "num_heads": 1, "activation": "elu"}
    assert values.keys() == settings.describe(settings.TorsoConfig).keys()
    assert networks.Torso.of(MIXED, settings.TorsoConfig(**values)) == networks.Torso(
        MIXED, **values
    )
    assert networks.Torso.of(MIXED, make_config(**values, layer_norm=True)).layer_norm


def test_a_config_may_set_only_the_hidden_sizes():
    config = make_config(num_envs=4, num_epochs=2, hidden_sizes=(3,))
    assert networks.Torso.of(MIXED, config) == networks.Torso(MIXED, hidden_sizes=(3,))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_size": (3,)}, "ignore the setting 'hidden_size'. Rename it to 'hidden_sizes'"),
        ({"width": 3}, "needs a Config with the setting hidden_sizes"),
        ({"hidden_sizes": (3,), "layernorm": True}, "Rename it to 'layer_norm'"),
        (
            {"hidden_sizes": (3,), "activation": "elu"},
            "'activation'. Derive .* settings.TorsoConfig",
        ),
    ],
)
def test_a_torso_never_silently_falls_back_on_its_defaults(fields, message):
    with pytest.raises(InputError, match=message):
        networks.Torso.of(MIXED, make_config(**fields))


@pytest.mark.parametrize("center_first", [False, True])
def test_dueling_values_centre_the_advantages_over_the_actions(center_first):
    value, advantages = np.float32([[10, 20]]), np.float32([[1, 0], [3, 8]])
    got = networks.dueling_values(value, advantages, axis=0, center_first=center_first)
    assert got.tolist() == [[9, 16], [11, 24]]


def test_a_squashed_gaussian_head_bounds_its_standard_deviation():
    net = transformed(lambda x: networks.squashed_gaussian_head(x, 2))
    params = {"policy": {"w": jnp.array([[0.5, -3, -100, 100]]), "b": jnp.zeros(4)}}
    policy = jax.jit(net.apply)(params, jnp.ones(1))
    np.testing.assert_allclose([policy.mean, np.log(policy.std)], [[0.5, -3], [-5, 2]], rtol=1e-6)


def test_convolutions_need_a_grid():
    with pytest.raises(InputError, match="Use network=mlp"):
        networks.Torso(MIXED._replace(observation=Observation(specs.Array((4,), float))), "cnn")


@pytest.mark.parametrize("as_product", [True, False])
@pytest.mark.parametrize(
    ("side", "stride", "depth"), [(3, 1, 2), (3, 2, 2), (4, 2, 2), (8, 4, 2), (3, 1, 32)]
)
def test_both_forms_of_convolution_agree_with_scipy(as_product, side, stride, depth):
    image = np.random.default_rng(0).normal(size=(17, 14, depth)).astype(np.float32)
    net = transformed(lambda x: networks.Conv(3, side, stride, as_product=as_product)(x))
    kernel = random_weights(net.init, image)["conv"]["w"]
    params = {"conv": {"w": kernel, "b": np.arange(3, dtype=np.float32)}}
    expected = [scipy.signal.correlate(image, kernel[..., c], "valid") + c for c in range(3)]
    expected = np.concatenate(expected, axis=-1)[::stride, ::stride]
    np.testing.assert_allclose(jax.jit(net.apply)(params, image), expected, atol=1e-4)


@pytest.mark.parametrize(("network", "size"), [("auto", 1_684_128), ("resnet", 2_080_720)])
def test_the_standard_torsos_have_their_papers_numbers_of_weights(network, size):
    # 8,224 + 32,832 + 36,928 + 3,137 x 512; and 9,872 + 41,632 + 46,240 + 3,873 x 512.
    frames = specs.BoundedArray((84, 84, 4), np.uint8, 0, 255)
    torso = networks.Torso(MIXED._replace(observation=Observation(frames)), network, (512,))
    weights = jax.eval_shape(
        transformed(lambda x: torso(Observation(x))).init, KEY, spaces.zeros(frames)
    )
    assert sum(leaf.size for leaf in jax.tree.leaves(weights)) == size


def test_pooling_agrees_with_xlas():
    image = jax.random.normal(KEY, (7, 6, 2))
    expected = jax.lax.reduce_window(image, -np.inf, jax.lax.max, (3, 3, 1), (2, 2, 1), "SAME")
    np.testing.assert_array_equal(jax.jit(vision.max_pool)(image), expected)


def test_orthogonal_weights_can_be_sampled_on_every_core_at_once():
    net = transformed(lambda x: networks.dense(x, 64, gain=2.0))
    keys = jax.random.split(KEY, (2, 8))
    init = jax.pmap(jax.vmap(lambda key: net.init(key, jnp.zeros(64)))).lower(keys).compile()
    # A batched QR decomposition here can hang for good, and not on every run.
    assert "f32[8,64,64]" not in "".join(
        line for line in init.as_text().splitlines() if "geqrf" in line
    )
    weights = np.asarray(init(keys)["linear"]["w"]).reshape(16, 64, 64)
    np.testing.assert_allclose(weights @ weights.mT, np.tile(4 * np.eye(64), (16, 1, 1)), atol=1e-4)
    assert len(set(weights[:, 0, 0])) == 16


def test_a_gaussian_head_is_centred_and_scaled_to_the_bounds():
    spec = MIXED._replace(action=specs.BoundedArray((2,), np.float32, [0, -np.inf], [4, np.inf]))
    net = transformed(lambda x: networks.policy_head(spec, x, None, initial_std=0.1))
    policy = net.apply(net.init(KEY, jnp.zeros(2)), jnp.full(2, 0.5))
    np.testing.assert_allclose([policy.mean, policy.std], [[3, 0.5], [0.2, 0.1]], rtol=1e-6)


def test_a_head_names_the_outputs_that_it_needs():
    with pytest.raises(InputError, match=r"need \(2,\)"):
        networks.policy_head(MIXED, jnp.zeros(3), None)


def image_spec(shape, dtype=np.float32, **more):
    leaf = specs.BoundedArray(shape, dtype, 0, 255)
    return EnvSpec(Observation(leaf), specs.DiscreteArray(2), **more)


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "kind"),
    [
        ((84, 84), np.uint8, "HW", "nature"),
        ((84, 84), np.float32, "HW", "nature"),
        ((4, 84, 84), np.float32, "CHW", "nature"),
        ((84, 84, 3), np.float32, "HWC", "nature"),
        ((4, 96, 96, 3), np.uint8, "THWC", "nature"),
        ((4, 3, 32, 32), np.float32, "TCHW", "cnn"),
        ((10, 10, 10), np.float32, "HWC", "cnn"),
        ((17, 19, 19), np.float32, "CHW", "cnn"),
        ((8, 128), np.uint8, "", "mlp"),
        ((15, 7), np.float32, "", "mlp"),
        ((50, 50), np.int32, "", "mlp"),
        ((25, 3, 3), np.float32, "", "mlp"),
    ],
)
def test_auto_convolves_images_in_any_layout(shape, dtype, layout, kind):
    spec = image_spec(shape, dtype)
    assert (spaces.image_layouts(spec), networks.Torso(spec).kind) == ((layout,), kind)


def test_stacked_frames_are_convolved_as_channels():
    frames = np.random.default_rng(0).random((2, 3, 9, 8), np.float32)
    layouts = [frames, frames.transpose(0, 2, 3, 1), frames.reshape(6, 9, 8)]
    by_hand = np.stack([frames[t, c] for t in range(2) for c in range(3)], axis=-1)

    def embed(image):
        net = transformed(networks.Torso(image_spec(image.shape), hidden_sizes=(2,)).__call__)
        return jax.jit(net.apply)(random_weights(net.init, Observation(image)), Observation(image))

    expected = embed(by_hand)
    for image in layouts:
        np.testing.assert_allclose(embed(image), expected, 1e-5)


def test_a_spec_can_say_what_is_an_image():
    assert networks.Torso(image_spec((84, 84), image_layouts=("",))).kind == "mlp"
    with pytest.raises(InputError, match="a letter for each of its axes"):
        spaces.check(image_spec((84, 84), image_layouts=("CHW",)))
