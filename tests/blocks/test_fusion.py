"""The fused MLP, with its kernels in Pallas's interpreter, against Haiku's own layers."""

import sys

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from shoal.blocks import gradients, networks, platforms
from shoal.blocks.networks import chains, kernels, primitives

ACTIVATIONS = {"tanh": jnp.tanh} | {n: getattr(jax.nn, n) for n in ("relu", "swish", "elu", "gelu")}


@pytest.fixture(autouse=True)
def _as_on_a_gpu(request, monkeypatch):
    """The check that a device makes before it uses a kernel has tests of its own."""
    primitives._kernels_work.cache_clear()
    if "check" not in request.node.name:
        monkeypatch.setattr(primitives, "_check_kernels", lambda *_: None)
    with platforms.assume("gpu"), jax.default_matmul_precision("highest"):
        yield
    primitives._kernels_work.cache_clear()


def pair(sizes, activation="tanh", layer_norm=False):
    """Shoal's network and Haiku's as functions (weights, x), and a maker of random weights."""

    def ours(x):
        return networks.dense(networks.mlp(x, sizes[1:-1], activation, layer_norm), sizes[-1])

    def haikus(x):
        for size in sizes[1:-1]:
            x = hk.Linear(size)(x)
            x = ACTIVATIONS[activation](hk.LayerNorm(-1, True, True)(x) if layer_norm else x)
        return hk.Linear(sizes[-1])(x)

    ours, haikus = (hk.without_apply_rng(hk.transform(fn)) for fn in (ours, haikus))
    example = jax.random.key(0), jnp.zeros(sizes[0])
    shapes = jax.eval_shape(haikus.init, *example)
    assert jax.eval_shape(ours.init, *example) == shapes

    def weights(*leading):
        return jax.tree.map(lambda x: normal(*leading, *x.shape) / x.shape[0] ** 0.5, shapes)

    return ours.apply, haikus.apply, weights


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def batch_loss(network):
    return lambda weights, x: jnp.sin(jax.vmap(network, (None, 0))(weights, x)).sum()


def assert_same(transform, ours, haikus, *arguments):
    got, expected = jax.jit(lambda *a: [transform(f)(*a) for f in (ours, haikus)])(*arguments)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=2e-4 * max(np.abs(y).max(), 1))


def kernels_in(fn, *arguments):
    """How many forward and backward kernels a function has when it is lowered for a GPU."""
    card = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        text = jax.jit(fn).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return text.count('name = "mlp_forward"'), text.count('name = "mlp_backward"')


def random_case(seed):
    rng = np.random.default_rng(seed)
    sizes = [int(rng.integers(2, 70)) for _ in range(rng.integers(2, 5))] + [
        int(rng.integers(1, 9))
    ]
    runs, rows = int(rng.integers(1, 4)), int(rng.integers(1, 150))
    case = sizes, [*ACTIVATIONS][seed % 5], bool(seed % 2), runs, rows
    marks = pytest.mark.exhaustive if seed > 4 else [pytest.mark.slow] * (seed > 1)
    return pytest.param(*case, marks=marks, id=str(seed))


@pytest.mark.parametrize(
    ("sizes", "activation", "layer_norm", "runs", "rows"), [*map(random_case, range(10))]
)
def test_outputs_and_gradients_are_those_of_haikus_layers(
    sizes, activation, layer_norm, runs, rows, monkeypatch
):
    monkeypatch.setattr(kernels, "_BLOCKS", 4)  # So that a block has several tiles.
    ours, haikus, weights = pair(sizes, activation, layer_norm)

    def transform(network):
        outputs = jax.vmap(jax.vmap(network, (None, 0)))
        gradients = jax.vmap(jax.grad(batch_loss(network), (0, 1)))
        return lambda *arguments: (outputs(*arguments), gradients(*arguments))

    assert_same(transform, ours, haikus, weights(runs), normal(runs, rows, sizes[0]))


def in_ensembles(network):
    def loss(weights, x):
        members = jax.vmap(jax.vmap(network, (0, None)), (None, 0))(weights, x)
        return members.min(axis=1).sum()

    return jax.vmap(jax.grad(loss, (0, 1)))


@pytest.mark.slow
def test_an_ensemble_in_each_run_is_one_kernel_each_way():
    ours, haikus, weights = pair([5, 20, 1])
    arguments = weights(3, 2), normal(3, 7, 5)
    assert_same(in_ensembles, ours, haikus, *arguments)
    assert kernels_in(in_ensembles(ours), *arguments) == (1, 1)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([4, 64, 64, 2], (1, 1)), ([400, 64, 64, 3], (1, 1)), ([4, 512, 512, 2], (0, 0))],
    ids=["torso and head", "all but a wide first product", "too wide"],
)
def test_the_sizes_decide_what_is_fused(sizes, expected):
    ours, _, weights = pair(sizes)
    gradient = jax.vmap(jax.grad(batch_loss(ours)))
    assert kernels_in(gradient, weights(2), normal(2, 8, sizes[0])) == expected


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[300, 24, 24, 3], [4, 128, 128, 100, 2]])
def test_a_network_that_fits_only_in_parts_is_still_the_same_function(sizes):
    ours, haikus, weights = pair(sizes, "relu", layer_norm=True)
    assert_same(lambda f: jax.grad(batch_loss(f)), ours, haikus, weights(), normal(5, sizes[0]))


def test_another_platform_float64_and_the_switch_get_plain_layers(monkeypatch):
    ours, _, weights = pair([4, 8, 2])

    def is_fused(dtype=np.float32):
        arguments = jax.tree.map(lambda x: x.astype(dtype), (weights(), normal(4)))
        return "fused_mlp" in str(jax.make_jaxpr(lambda *a: ours(*a))(*arguments))

    assert is_fused()
    with platforms.assume("tpu"):
        assert not is_fused()
    with jax.enable_x64():
        assert not is_fused(np.float64)
    monkeypatch.setenv("SHOAL_FUSED_MLP", "0")
    assert not is_fused()


@pytest.mark.parametrize(
    "stop", [jax.lax.stop_gradient, gradients.constant, lambda x: optax.scale_gradient(x, 0.0)]
)
def test_a_head_is_not_fused_with_its_torso_across_a_stopped_gradient(stop):
    network = hk.transform(lambda x: networks.dense(stop(networks.mlp(x, [5, 5])), 1)[0])
    weights = pair([3, 5, 5, 1])[2]()
    gradient = jax.grad(lambda weights: network.apply(weights, None, normal(3)))
    for grads in (gradient(weights), jax.jit(gradient)(weights)):
        assert [bool(layer["w"].any()) for layer in grads.values()] == [False, False, True]


def squared_norm_of_gradient(loss):
    return lambda *a: sum(jnp.square(x).sum() for x in jax.tree.leaves(jax.grad(loss)(*a)))


def scanned(loss):
    return lambda w, x: jax.lax.scan(lambda s, _: (s + loss(w, x * s), None), 1.0, length=2)[0]


@pytest.mark.parametrize(
    "derivative",
    [
        lambda loss: lambda *a: jax.jvp(loss, a, a),
        lambda loss: jax.grad(squared_norm_of_gradient(loss)),
        pytest.param(lambda loss: jax.hessian(loss, 1), marks=pytest.mark.slow),
        pytest.param(lambda loss: jax.jacfwd(loss), marks=pytest.mark.slow),
        pytest.param(lambda loss: jax.grad(jax.checkpoint(scanned(loss))), marks=pytest.mark.slow),
        pytest.param(
            lambda loss: lambda w, x: jax.vmap(jax.grad(loss), (None, 0))(w, x[:, None]),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda loss: lambda w, x: jax.vmap(jax.grad(loss, 1), (None, 0))(w, x[:, None]),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["jvp", "second", "hessian", "jacfwd", "remat", "per example", "per input"],
)
def test_other_derivatives_are_those_of_haikus_layers(derivative):
    ours, haikus, weights = pair([3, 5, 2])
    assert_same(lambda f: derivative(batch_loss(f)), ours, haikus, weights(), normal(4, 3))


def test_an_export_has_no_kernel_and_takes_any_batch():
    ours, haikus, weights = pair([3, 5, 2])
    params, batch = weights(), jax.export.symbolic_shape("batch, 3")
    exporter = jax.export.export(
        jax.jit(jax.vmap(lambda x: ours(params, x))), platforms=["cpu", "cuda"]
    )
    exported = exporter(jax.ShapeDtypeStruct(batch, jnp.float32))
    assert "triton" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(normal(6, 3)), haikus(params, normal(6, 3)), atol=1e-5)


@pytest.mark.slow
def test_pmap_shard_map_and_sharded_arguments_all_give_the_same_gradients():
    ours, haikus, weights = pair([3, 5, 2])
    x, mesh = normal(2, 4, 3), jax.sharding.Mesh(np.array(jax.devices()), "data")
    x = np.resize(x, (mesh.size, 4, 3))
    expected = jax.grad(batch_loss(haikus))(weights(), x.reshape(-1, 3))
    gradient, split = jax.grad(batch_loss(ours)), jax.P("data")
    mapped = jax.shard_map(gradient, mesh=mesh, in_specs=(jax.P(), split), out_specs=jax.P())
    sharded = jax.device_put(x.reshape(-1, 3), jax.NamedSharding(mesh, split))
    summed = jax.tree.map(lambda g: g.sum(0), jax.pmap(gradient, in_axes=(None, 0))(weights(), x))
    for got in (summed, jax.jit(mapped)(weights(), sharded), jax.jit(gradient)(weights(), sharded)):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The fused MLP")
def test_the_check_accepts_the_kernels_in_bfloat16_too():
    chain = chains.Chain(("multiply", "add", "relu", "multiply", "add"), "bfloat16", None)
    assert primitives._kernels_work(chain, ((3,), (3, 20), (20,), (20, 2), (2,)))


def lose_triton(monkeypatch):
    monkeypatch.delattr(networks, "kernels")
    monkeypatch.delitem(sys.modules, kernels.__name__)
    monkeypatch.delattr(jax.experimental.pallas, "triton")
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)


def lose_a_block(monkeypatch):
    launch = kernels._launch

    def launch_too_few(kernel, inputs, shapes, blocks, interpret):
        return launch(kernel, inputs, shapes, blocks - 1, interpret)

    monkeypatch.setattr(kernels, "_launch", launch_too_few)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lose_triton, "import of jax.experimental.pallas.triton"),
        pytest.param(lose_a_block, "its results differ", marks=pytest.mark.slow),
    ],
)
def test_kernels_that_fail_the_check_are_reported_and_not_used(fault, cause, monkeypatch):
    ours, haikus, weights = pair([3, 5, 2])
    fault(monkeypatch)
    with pytest.warns(UserWarning, match=f"plain layers are used: {cause}") as caught:
        assert_same(lambda f: jax.grad(batch_loss(f)), ours, haikus, weights(), normal(4, 3))
    assert len(caught) == 1
