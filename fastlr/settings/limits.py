"""Limits on input, which docs/inputs.md lists, and the sizes at which data counts as large."""

LARGEST_INDEX = 2**31 - 2
MOST_ROWS_IN_MEMORY = 2**31 - 1
LONGEST_LINE = 64 << 20
MOST_COLUMNS = 1_000_000
MOST_CLASSES = 5_000_000
MOST_FLAT_CLASSES = 100_000
LARGEST_MODEL = 16 << 30
HASH_BITS = 24  # of Vowpal Wabbit's lines, and of a table's categories and bins
HASHED_FEATURES, SPARE_HASH_BITS = 1 << HASH_BITS, 64 - HASH_BITS
FIRST_ROWS = 1000  # of new rows, which settle how their numbers and dates are spelt
KEPT_WEIGHTS = 6_000_000  # of a text model, unasked: about 30 MB in a file

# Past either of the first two, features and C are chosen on a sample, which is read in pieces.
SMALL_ROWS, SMALL_BYTES = 1 << 19, 128 << 20
SAMPLED_ROWS, SAMPLED_BYTES, SAMPLED_PIECE = 1 << 17, 32 << 20, 16 << 10
