from pathlib import Path

from project.surface import surface

# CHANGELOG.md has the upgrade step for each of these.
WITHDRAWN = "json models [].model."  # a model is printed with a stack, and no flat fields


def test_what_the_manual_of_release_8c9b786_shows_is_still_there():
    released = Path(__file__).with_name("release-8c9b786.txt").read_text("utf-8").splitlines()
    assert len(released) > 1000
    gone = set(released) - set(surface())
    assert sorted(fact for fact in gone if not fact.startswith(WITHDRAWN)) == []
