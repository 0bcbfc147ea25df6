"""The measured thresholds of the Hopper attention kernels. They change speed and memory, and no result's meaning.

Each group names the suites of `python -m benchmarks` that show a change to it, whose saved results are from an H200.
The tile shapes are in `forward/tiles.py` and `backward/tiles.py`, and `docs/tuning.md` lists the slower designs.
"""

# How jobs are ordered and dealt: the suites `long`, `varied`, `packed` and `busy`.

L2_SECTION_BYTES = 24 << 20
"""The jobs of one section stream this many bytes, which is half of L2."""
LEAST_WAVES_FOR_A_COUNTER = 3
"""With fewer jobs for each block, dealing equal jobs in advance loses little even on a busy card."""
LEAST_CLAIMS = 24
"""A block claims jobs at least this often, so that the last claims end close together."""
TINY_JOB_ROWS = 128
"""Jobs that stream at most this many rows are claimed several at a time."""
LONG_JOB_ROWS = 2048
"""Jobs that stream at least this many rows are claimed as late as can be."""

# The forward pass: the suites `vision`, `varied` and `fp8`.

MOST_KEYS_HEAD_BY_HEAD = 768
"""Up to this many keys the forward pass waits for memory, so the jobs of a head start together."""
JOB_OVERHEAD_KEYS = 96
"""Starting and ending a job takes as long as this many keys."""
LATE_QUERY_KEYS = 32
"""With one stage of Q, a job's queries are loaded only after the last job's, which adds this many."""
LEAST_WIDENED_AHEAD_BYTES = 4 << 20
"""A kernel of its own widens at least this much of FP8 values, for the first jobs."""
LEAST_READERS_TO_WIDEN = {64: 0, 128: 64, 256: 256}
"""By head size, this many queries must see a key before the forward kernel has time to widen any values itself."""
MORE_READERS_TO_WIDEN_ALL = 800
"""With this many more, it widens all of the rest."""

# Decoding: the suite `decode`.

LEAST_SPLIT_TILES = 2
"""A split is worth its merge from this many key tiles."""
DECODING_STAGES = 3
"""More tiles in flight gain nothing."""

# The planner's estimates, in clocks of one multiprocessor: the suites `serving`, `random-cache` and `latent`.

CLOCKS_PER_COLUMN = 11.5 / 256
"""64 rows take this long on a key, for each column of the key and its value."""
LEAST_COLUMNS_COUNTED = 176
"""Narrower heads wait for the softmax."""
LEAST_CLOCKS_PER_COLUMN = {False: 18 / 256, True: 18 / 256}
"""A key takes this long however few its rows are, in 16 bits and in FP8."""
NARROW_CLOCKS_PER_COLUMN = {False: 16 / 256, True: 10 / 256}
"""A narrow job takes only this long."""
CLOCK_RATE, SHARE_OF_BANDWIDTH = 1.755e9, 0.9
"""These are what a busy card keeps up."""
JOB_CLOCKS = 4000
LATENT_TILE_CLOCKS, LATENT_NARROW_TILE_CLOCKS, LATENT_JOB_CLOCKS = 3000, 2400, 5000
CLOCKS_PER_PARTIAL_FLOAT = 0.45
MERGE_CLOCKS = 5500
MOST_SEQUENCES_OF_A_SMALL_PLAN = 24
LEAST_CLOCKS_FOR_TWO_BLOCKS = 30000
"""A second block on each multiprocessor gives a shorter call too much to merge."""
LEAST_WAVES_FOR_TWO_BLOCKS = 4
"""Steps on an FP8 cache gain from it only where their jobs make this many waves."""
LEAST_INVARIANT_PART_CLOCKS = 14000
"""In deterministic mode a part takes at least this long for each 64 rows, since an unsplit job pays for it too."""

# The host's estimates in `estimates.py`, in the same clocks: the suites `random-*` and `decode`.
# They are fitted to the times of every kernel on randomly drawn calls.

OVERLAP_POWER = 4.4
"""Two limits on a time combine as a norm of this order."""
BUSY_CLOCKS_PER_COLUMN, SOFTMAX_COLUMNS = 0.0196, 183
"""64 rows take this long on a key, for each of its columns. The softmax counts as so many more."""
LONE_CLOCKS_PER_COLUMN, LONE_SOFTMAX_COLUMNS, LONE_TILE_CLOCKS = 0.025, 320, 260
"""These hold when no other group covers their waits. Each tile then also takes some time of its own."""
TILES_AHEAD = 0.85
"""Groups that a job leaves idle get about so many tiles into the next jobs."""
NARROW_TILE_CLOCKS_PER_COLUMN = 0.067
GATHERING_COST = 1.09
"""The ragged kernel takes this much longer on a score than the forward kernel."""
FORWARD_JOB_CLOCKS, BLOCK_CLOCKS_PER_COLUMN = 990, 2.1
"""A job takes this long to start and end, and each of its blocks of 64 rows adds this for each column."""
LATE_QUERY_CLOCKS_PER_COLUMN = 1.6
"""With one stage of Q, it adds this too."""
FIRST_TILE_CLOCKS_PER_COLUMN = 0.147
"""Nothing hides the wait for the first tile of keys."""
LOST_SHARE_OF_LAST_WAVE = 0.72
"""Of the multiprocessors that a last wave of equal jobs leaves idle. The others then run a little faster."""
FORWARD_CLOCKS, RAGGED_CLOCKS, DECODING_CLOCKS = 8100, 13400, 10400
"""The least call of each kernel takes this long."""
TABLE_CLOCKS, PLANNING_CLOCKS = 6250, 11000
"""A packed batch adds this to the forward kernel, and this to the ragged one."""
COUNTING_CLOCKS, SHARE_LOST_UNPLANNED = 4100, 0.145
"""Without the planner it adds this, and this share of the jobs' time, since all sequences then have the same parts."""
DECODING_CLOCKS_PER_COLUMN, DECODED_ROW_TILE_CLOCKS_PER_COLUMN = 0.18, 4.2
"""In the decoding kernel each 16 rows after the first take this long on a key. Any 16 add this to a segment."""
SEGMENT_CLOCKS, SEGMENT_KEYS = 1000, 66
"""Each segment there also takes this long, and leaves so many keys of its last tile empty."""
MASK_CLOCKS = 6000
"""The forward and the ragged kernel follow a small kernel that reads a bias."""
GUARDED_SHARE, SKIPPED_SHARE = 0.25, 0.1
"""Of the keys' bytes: the guard reads those that a mask hides, and the ragged kernel skips what a boolean one does."""

# The forms of the backward pass: the suites `vision`, `packed` and `sweep`.

MOST_SHORT_KEYS = 256
"""The short form serves up to this many keys."""
MOST_SHORT_KEYS_OF_MANY_HEADS, MANY_HEADS_WAVES = 384, 3
"""Its jobs are whole heads, so it serves more keys only if the heads make this many waves."""
MOST_SHORT_PACKED_QUERIES = 1024
"""In a packed batch every block keeps the longest sequence's dQ in memory, so the short form limits its queries."""
MOST_WORKSPACE_BYTES = 560 << 20
"""This holds the dS of two causal heads of 16384 tokens, which fill the card."""
MOST_BLOCK_SCORES = 1 << 28
"""A call whose dS does not fit is cut into blocks of so many scores, whose jobs nearly make a wave."""
LAUNCH_ROWS = 400
"""The gaps around a launch take as long as streaming this many rows."""
STORED_MARGIN_OVER_7_PRODUCTS, STORED_MARGIN_OVER_8_PRODUCTS = 0.72, 0.85
"""The stored form must beat the wide one's estimate by these factors, since it also sends dS through memory."""

# The order and the splits of backward jobs: the suites `varied`, `long` and `deterministic`.

LEAST_RUNS, LONGEST_RUN = 8, 4
"""A head's tiles start in runs. Coarser runs stray too far from taking the longest job first."""
MOST_WAVES_IN_ONE_SECTION = 5
"""In deterministic mode, a banded call of up to this many waves forms one section."""
TASK_ROWS, ADDING_ROWS = 30, 128
"""Starting and ending a task takes as long as streaming so many rows, and adding its gradients to sums so many more."""
CONVERTING_ROWS, SUMMING_ROWS = 256, 256
"""Zeroing and converting those sums takes this long for each tile of them, and this long once."""
LEAST_HEAD_SPLITS = 4
"""Summing costs about the same for two jobs as for four."""
DRIFTING_GROUP, DRIFTING_JOB_ROWS = 6, 6000
"""From this many query heads for a key head and this many streamed rows, unsplit jobs miss each other in L2."""
DRIFTING_GROUP_IN_A_WINDOW, DRIFTING_JOB_ROWS_IN_A_WINDOW = 4, 2500
"""Under a window that happens sooner."""

# A bias that may be a mask: the suites `random-masked` and `flex-more`.

LEAST_SCORES_FOR_TILES = {False: 1 << 22, True: 1 << 26}
"""With fewer, the launches that turn a boolean or an additive mask into tiles cost more than they save.

An additive one needs more, since the kernels for any bias are launched too.
"""
LEAST_KEYS_FOR_TILES = 192
"""Shorter rows have too few tiles to skip."""

# Lists of keys: the suite `top-k`. Each pair is for the forward and the backward pass.

SECONDS_WITH_BITS = {False: 3.4e-15, True: 9e-15}
"""The dense kernels take this long on a score, for each column of the key and its value."""
SECONDS_OF_GATHERING = {False: (2.8e-13, 4e-15), True: (1.8e-12, 1.5e-14)}
"""A column of a gathered key takes this long to move, and this long for each head that shares it."""
MOST_TABLE_ROWS = 1 << 26
"""One launch gathers at most so many keys, which bounds its table."""
