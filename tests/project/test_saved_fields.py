"""Model, GPU, profile and sweep files and configs share one reader."""

import pytest

from kvreplay.files import read_fields


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("text", ['name = "é"\r\n', '# Mac\rname = "é"', '{"name": "é"}'])
def test_fields_are_read_in_any_unicode_encoding(tmp_path, encoding, text):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_fields(tmp_path / "file", "model") == {"name": "é"}
