"""The stated limits. docs/component.md has them in one table."""

MAX_CLASSES = 1_000_000
MAX_LABEL_BYTES = 1_000

# From this many records on, a feature is no class label if this share of them are a class of their own.
DISTINCT_FROM_RECORDS = 50
MAX_DISTINCT_SHARE = 0.9

MAX_GROUPS = 1_000_000
MAX_GROUP_CLASS_PAIRS = 4_000_000

# A record and the batch that it travels in must fit Dataflow's 80 MB for one element.
MAX_RECORD_BYTES = 64 << 20

# A named `per_class` is refused when it passes both of these.
MAX_GROWTH = 20
GROWTH_FROM_RECORDS = 1_000_000

# Keeps every sum over classes inside int64.
MAX_PER_CLASS = 10**12
MAX_SPLITS = 1_000

# Kubeflow carries numbers as doubles.
MAX_SEED = 2**53

# Running totals of fractional shares are exact in float64 up to here.
MAX_START_STEP = 10**12
MAX_BATCH_SIZE = 2**22

# `logit_offsets` holds a number for every y up to the largest.
MAX_OUTPUTS = 10_000_000
