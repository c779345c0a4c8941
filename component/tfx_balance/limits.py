"""The stated limits. docs/reference/component.md has them in one table."""

MAX_CLASSES = 1_000_000
MAX_FEATURES = 20_000
MAX_LABEL_BYTES = 1_000

# From this many records on, a feature is no class label if this share of them are a class of their own.
DISTINCT_FROM_RECORDS = 50
MAX_DISTINCT_SHARE = 0.9

# The cut holds all groups in memory.
MAX_GROUPS = 10_000_000
MAX_GROUP_CLASS_PAIRS = 40_000_000

# The plan has a few numbers for each pair of a split or fold with a stratum or set of labels.
MAX_PLAN_ENTRIES = 20_000_000

# A record and the batch that it travels in must fit Dataflow's 80 MB for one element.
MAX_RECORD_BYTES = 64 << 20

# A named `per_class` grows a split by at most this many times, unless it stays as small as this.
MAX_GROWTH = 20
GROWTH_FROM_RECORDS = 1_000_000
GROWTH_FROM_BYTES = 128 << 20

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
