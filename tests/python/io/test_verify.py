"""`tensorlift.verify`."""

import hashlib

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorlift


def test_a_sound_file_gives_a_report_and_warns_until_it_has_a_hash(tmp_path):
    path, seen = tmp_path / "model.safetensors", []
    save_file({"w": np.ones(1000, np.float32)}, path)
    with pytest.warns(UserWarning, match="no hash to check"):
        assert tensorlift.verify(path)["files"][0]["checks"] == []
    path.with_suffix(".sha256").write_text(hashlib.sha256(path.read_bytes()).hexdigest())
    report = tensorlift.verify(tmp_path, progress=lambda done, total: seen.append((done, total)))
    assert (report["ok"], report["damage"], report["warnings"]) == (True, [], [])
    assert seen[-1] == (path.stat().st_size,) * 2


def test_damage_raises_with_all_of_it(tmp_path):
    save_file({f"w{i:02}": np.array([np.nan, np.inf]) for i in range(12)}, tmp_path / "model.safetensors")
    with pytest.raises(tensorlift.Error, match=r'(?s)"w00" has 1 NaN and 1 infinity.*and 2 more') as raised:
        tensorlift.verify(tmp_path)
    assert [damage["tensor"] for damage in raised.value.report["damage"]] == [f"w{i:02}" for i in range(12)]
    with pytest.raises(FileNotFoundError):
        tensorlift.verify(tmp_path / "none.safetensors")
