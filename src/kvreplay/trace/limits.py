"""What the readers refuse. Each limit is far above real use."""

MAX_TOKENS = 100_000_000  # a prompt, or an output
MAX_BLOCK_SIZE = 2**20
MAX_TIME_NS = 2**62  # 146 years, so that the difference of any two times fits 64 bits
# From 2001 to 2100, in nanoseconds. In no two units do these overlap.
EPOCH_NS = (10**18, 4_100_000_000 * 10**9)
MAX_DELAY_NS = 2 * 365 * 86400 * 10**9
MAX_SUBAGENT_DEPTH = 32
BYTES_PER_TOKEN = 4  # where text is not tokenized; it makes four bytes one 32-bit "token"
# Text stands for at most this many times the tokens that we count in it. The rest of a logged
# length is something that the log does not show, so it is not taken as shared.
MAX_STRETCH = 4
