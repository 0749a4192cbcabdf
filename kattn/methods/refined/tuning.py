"""Refined's tuned constants.

They were fitted together, for the fewest keys at a given error of the worst queries, on activations at 8,192 tokens:
DINOv2-small on the astronaut photograph, ModernBERT-base and SmolLM2-135M on Frankenstein, ModernBERT-base on masked
WikiText-2, and SmolLM2-135M on JSON with UUID keys. `CEILING` also rests on ModernBERT-base on Sherlock Holmes.
"""

# Clustering
FEWEST = 3072  # tokens from which it pays in a bidirectional row
SHAPERS, CAUSAL_SHAPERS = 1024, 384  # queries that describe a key head's; a causal row holds its own in the cache
TOKENS = 256  # that stand for all the keys or values in a statistic
RIDGE = 0.07  # a little of every direction, for the sake of the rare query that looks where few others do
VALUE_WEIGHT = 0.5  # the variance of the values, beside that of the keys
LIFT, MOST_LIFT = 0.3, 1.5  # of a landmark's logit, for the variance of its members'
OVERLAP = 8  # a causal chunk stays exact for this fraction of the next

# How far a member's logit may stand above its landmark's, for a query as unusual as u. With d the deviation within
# the cluster and m that of its farthest member: u (SLOPE d + STEEP max(m - KNEE, 0) - SLACK) + u² (BEND d + ALARM).
SLOPE, SLACK, BEND, ALARM = 0.75, 0.5, 0.8, 0.3
STEEP, KNEE = 1.6, 2.3  # heads that look up one token have wide clusters, and their queries line up with a member
STRAY = 0.25  # how far d leans from the mean member to the farthest
TIGHT = 0.7  # below this d, a landmark's error shrinks with it
RARITY, RARITY_RIDGE = 0.15, 0.02  # the part of u that comes from directions that few queries use
SCOUTING = 1.0  # added to the score of a key that a query has looked at: a row's first and last, or its neighbours

# Rare lookups: either the query or the key must stand out for their product to be large.
STRANGE = 2.0  # a query more unusual than this is exact
OUTLIER, REACH = 10.0, 8.0  # a member this far out, in a typical cluster's variances, adds its distance to the slope

# Thresholds, as multiples of the tolerance times the size of a head's output
CEILING, CAUSAL_CEILING = 1.15, 0.75  # probes see the mean error; these hold the worst queries'
RUNGS, RUNG = 4, 3.0  # thresholds tried, and the ratio between them
PROBES, CAUSAL_PROBES = 48, 8  # queries for a key head; positions for a causal chunk
MEMORY = 0.7  # of earlier chunks' probes
WORTHWHILE_COST = 0.9  # a head whose routes would cost more than this share of exact attention runs exactly

# Tables of 16 bits
LEAST_NARROW = 0.005  # the tolerance below which the rounding of values and weights, about 0.001, matters
ROUNDING = 2.5e-5  # of a logit, over the norms of its query and key; twice what is measured

# Tiles, on the same inputs, and on both books at 16,384 or 32,768 tokens. A query also gets what the others of its
# tile chose, so its own choice can be bolder.
TILE_CEILING, TILE_CAUSAL_CEILING = 2.0, 1.5
TILE_MARGIN = 0.75  # of the SLOPE, SLACK, BEND and ALARM above, in a sorted tile
QUORUM, QUORUM_RATIO = 32, 3.0  # a sorted tile's queries can err alike: so many, this near a threshold, pass it
TILE_SCOUTS = 8  # of the keys that a query has looked at, those that may make their tiles exact
TILE_PRICE = 1.0  # of a key in a chosen tile, over that of a key in exact attention
PROBE_SPAN, PROBE_GROWTH = 512, 1 + 1 / 48  # the nth causal probe lies at SPAN (GROWTH^n - 1)
PROBE_MEMORY = 24  # probes, over which their weight falls by e
