"""Model, GPU, profile and sweep files and configs share one reader."""

import pytest

from kvreplay.files.fields import read_fields
from kvreplay.search.sweep.file import read_sweep_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("text", ['name = "é"\r\n', '# Mac\rname = "é"', '{"name": "é"}'])
def test_fields_are_read_in_any_unicode_encoding(tmp_path, encoding, text):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_fields(tmp_path / "file", "model") == {"name": "é"}


def test_a_whole_number_in_a_grid_stays_as_it_was_written(tmp_path):
    (tmp_path / "s.toml").write_text('traces = ["t"]\n[grid]\nspeedup = [1, 2.0]\ngpus = [8.0]')
    assert repr(read_sweep_file(tmp_path / "s.toml").axes) == "{'speedup': [1, 2.0], 'gpus': [8]}"
