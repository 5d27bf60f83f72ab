import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.agents.experiment import InputError
from shoal.agents.experiment.common import pytrees
from shoal.agents.experiment.runners import device
from shoal.agents.experiment.storage import checkpoints
from shoal.agents.experiment.storage.checkpoints import segments


def state(row):
    return {
        "wide": np.arange(60, dtype=np.float32).reshape(4, 15).T + row,
        "flag": np.array(row % 2 == 0),
        "empty": np.zeros((3, 0)),
        "half": np.full(2, row, jnp.bfloat16),
        "big/count": np.array(2**40 + row),
    }


@pytest.mark.parametrize(("piece", "folders"), [(100, 9), (600, 2), (10**6, 1)])
def test_any_rows_come_back_from_pieces_of_any_size(piece, folders, tmp_path, monkeypatch):
    monkeypatch.setattr(pytrees, "PIECE_BYTES", piece)
    checkpoints.write(tmp_path / "saved", 5, map(state, (5, 6, 7)))
    assert len(list(tmp_path.glob("saved/rows-*"))) == folders
    got = list(checkpoints.read(tmp_path / "saved", range(6, 8)))
    np.testing.assert_equal(got, [state(6), state(7)])
    assert [x.dtype for x in got[0].values()] == [x.dtype for x in state(0).values()]


@pytest.mark.parametrize("name", ["déjà vu", "lr[1]", "a\\b", "gs:", "50%20 #?*", "\udce9"])
def test_a_checkpoint_is_whole_under_any_name(name, tmp_path):
    checkpoints.write(tmp_path / name / "saved", 0, [state(0)])
    assert [path.name for path in tmp_path.iterdir()] == [name]
    moved = (tmp_path / name).rename(tmp_path / f"{name} moved")
    np.testing.assert_equal(list(checkpoints.read(moved / "saved", range(1))), [state(0)])


def test_a_checkpoint_of_another_network_is_refused(tmp_path):
    digest = checkpoints.write(tmp_path / "saved", 0, [state(0)])
    (tmp_path / "saved" / ".DS_Store").write_text("left by a file manager")
    checkpoints.verify(tmp_path / "saved", digest, state(0), "")
    with pytest.raises(InputError, match=r"wide is float32\[15, 4\] in the file, and float64\[2\]"):
        checkpoints.verify(tmp_path / "saved", digest, state(0) | {"wide": np.zeros(2)}, "")


def test_a_large_array_is_written_only_where_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "MIN_BYTES", 1000)
    monkeypatch.setattr(pytrees, "PIECE_BYTES", 1000)
    frames = np.zeros((50, 3, 10), np.float32)  # Six segments.
    frames[:20] = np.arange(600).reshape(20, 3, 10)
    checkpoints.write(tmp_path / "first", 0, [state(0) | {"frames": frames}])
    frames[18] = -1
    digest = checkpoints.write(tmp_path / "second", 0, [state(0) | {"frames": frames}])
    # Two are as they were, one has changed, and the last three are the same zeros.
    links = sorted(path.stat().st_nlink for path in tmp_path.glob("second/segments/*"))
    assert links == [1, 2, 2, 2]
    shutil.rmtree(tmp_path / "first")
    checkpoints.verify(tmp_path / "second", digest, state(0) | {"frames": frames}, "")
    (got,) = checkpoints.read(tmp_path / "second", range(1))
    np.testing.assert_array_equal(got["frames"][7:19], frames[7:19])
    np.testing.assert_array_equal(got["frames"][17], frames[17])
    on_device = device.put([got["frames"], -frames], jax.devices()[0], (1, 2))
    np.testing.assert_array_equal(on_device, [[frames, -frames]])

    next(tmp_path.glob("second/segments/*")).write_bytes(b"\1" * 1000)
    with pytest.raises(InputError, match="is damaged"):
        checkpoints.check_digest(tmp_path / "second", digest, "")
