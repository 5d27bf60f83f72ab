import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from dm_env import specs

from shoal.blocks import networks, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.networks import vision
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
    params = jax.jit(jax.vmap(net.init, (0, None)))(jax.random.split(KEY, 3), features)
    assert params["torso/linear"]["w"].shape == (3, inputs, 7)
    assert jax.jit(jax.vmap(net.apply, (0, None)))(params, features).shape == (3, 7)


def assert_same_network(ours, plain, x):
    """The same parameters, and from random values of them the same outputs and gradients."""
    ours, plain = transformed(ours), transformed(plain)
    shapes, rng = jax.eval_shape(plain.init, KEY, x), np.random.default_rng(0)
    assert jax.eval_shape(ours.init, KEY, x) == shapes
    params = jax.tree.map(lambda like: np.float32(rng.normal(size=like.shape) / 4), shapes)

    def both(net):
        return jax.jit(jax.value_and_grad(lambda p: jnp.sin(net.apply(p, x)).sum()))(params)

    chex.assert_trees_all_close(both(ours), both(plain), rtol=1e-3, atol=1e-4)


def test_a_narrow_dense_layer_is_a_linear_one():
    x = np.float32(np.random.default_rng(1).normal(size=(5, 16)))
    assert_same_network(lambda x: networks.dense(x, 3), lambda x: hk.Linear(3)(x), x)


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
    params = {"conv": net.init(KEY, image)["conv"] | {"b": jnp.arange(3.0)}}
    kernel = np.asarray(params["conv"]["w"])
    expected = [scipy.signal.correlate(image, kernel[..., c], "valid") + c for c in range(3)]
    expected = np.concatenate(expected, axis=-1)[::stride, ::stride]
    np.testing.assert_allclose(net.apply(params, image), expected, atol=1e-4)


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
    np.testing.assert_array_equal(vision.max_pool(image), expected)


def test_orthogonal_weights_can_be_drawn_on_every_core_at_once():
    net = transformed(lambda x: networks.dense(x, 64, gain=2.0))
    keys = jax.random.split(KEY, (2, 8))
    init = jax.pmap(jax.vmap(lambda key: net.init(key, jnp.zeros(64))))
    # A batched QR decomposition here can hang for good, and not on every run.
    assert "f32[8,64,64]" not in "".join(
        line for line in init.lower(keys).compile().as_text().splitlines() if "geqrf" in line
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
        return net.apply(net.init(KEY, Observation(image)), Observation(image))

    for image in layouts:
        np.testing.assert_allclose(embed(image), embed(by_hand), 1e-6)


def test_a_spec_can_say_what_is_an_image():
    assert networks.Torso(image_spec((84, 84), image_layouts=("",))).kind == "mlp"
    with pytest.raises(InputError, match="a letter for each of its axes"):
        spaces.check(image_spec((84, 84), image_layouts=("CHW",)))
