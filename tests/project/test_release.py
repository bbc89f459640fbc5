from pathlib import Path

from project.surface import surface


def test_what_release_220a711_offered_is_still_there():
    released = Path(__file__).with_name("release-220a711.txt").read_text("utf-8").splitlines()
    assert len(released) > 1000
    assert sorted(set(released) - set(surface())) == []
