import polars as pl
import pytest

from kvreplay.errors import DataError
from kvreplay.library.reading import read_trace
from traces.helpers import contents, hit_blocks, row

ROWS = [row(5, [block]) for block in (7, 2**32 + 7, 2**64 - 1, 2**64 - 2, 7)]
WIDE = pl.DataFrame(ROWS, schema_overrides={"hash_ids": pl.List(pl.Int128)})


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (WIDE, {}),
        (WIDE.lazy(), {}),
        (WIDE.cast({"input_length": pl.Int128, "hash_ids": pl.Array(pl.Int128, 1)}), {}),
        (
            WIDE.with_columns(replay=pl.struct("hash_ids")).drop("hash_ids"),
            {"column": "hash_ids=replay.hash_ids"},
        ),
    ],
)
def test_128_bit_columns_read_as_the_same_rows_in_json_do(read, frame, options):
    trace = read_trace(frame, block_size=4, **options)
    assert contents(trace) == contents(read(ROWS, block_size=4))
    assert hit_blocks(trace) == 1


def test_128_bit_ids_survive_parquet(tmp_path):
    WIDE.write_parquet(tmp_path / "wide.parquet")
    assert hit_blocks(read_trace(tmp_path / "wide.parquet", block_size=4)) == 1


def test_ids_that_a_narrow_float_has_rounded_are_refused():
    def frame(*blocks):
        rows = pl.DataFrame([row(5, [block]) for block in blocks])
        return rows.cast({"hash_ids": pl.List(pl.Float32)})

    assert hit_blocks(read_trace(frame(7, 8, 7), block_size=4)) == 1
    with pytest.raises(DataError, match="floats too narrow"):
        read_trace(frame(2**24, 2**24 + 1), block_size=4)
