"""Input past these limits is refused at once. docs/inputs.md lists them."""

LARGEST_INDEX = 2**31 - 2
MOST_ROWS_IN_MEMORY = 2**31 - 1
LONGEST_LINE = 64 << 20
MOST_COLUMNS = 1_000_000
MOST_CLASSES = 5_000_000
MOST_FLAT_CLASSES = 100_000
LARGEST_MODEL = 16 << 30
HASHED_FEATURES = 1 << 24  # of Vowpal Wabbit's lines, and of a table's categories and bins
SPARE_HASH_BITS = 65 - HASHED_FEATURES.bit_length()
FIRST_ROWS = 1000  # of new rows, which settle how their numbers and dates are spelt
KEPT_WEIGHTS = 6_000_000  # of a text model, unasked: about 30 MB in a file
