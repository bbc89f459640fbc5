"""Any other table, with its columns named by `--column`."""

from kvreplay.trace.formats.layout import Format

FORMAT = Format("custom", marks=(), usual_block_size=512)
