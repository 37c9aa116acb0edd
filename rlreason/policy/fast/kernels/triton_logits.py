"""The Triton kernels that read logits: for the draw, and for the head's scores and their gradient.

A row of logits is WIDTH blocks of WIDTH tokens, as in `plain_draw`. Only `summarise_blocks` reads all of them going
forward, and the sampler and the trainer share it, so that equal logits give them equal log-probabilities.
"""

import triton
import triton.language as tl


@triton.jit
def summarise_blocks(
    Logits,  # [rows, VOCABULARY]
    Masses,  # [rows, WIDTH]: each block's log-sum-exp
    Entropies,  # and the entropy within it
    temperature,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    lanes = tl.arange(0, LANES)[None, :]
    tokens = blocks[:, None] * WIDTH + lanes
    exists = (lanes < WIDTH) & (tokens < VOCABULARY)
    scores = tl.load(Logits + row * VOCABULARY + tokens, exists, float("-inf")).to(tl.float32) / temperature
    top = tl.maximum(tl.max(scores, 1), -1e30)
    below = scores - top[:, None]
    weights = tl.exp(below)
    total = tl.sum(weights, 1)
    is_empty = total == 0
    total = tl.where(is_empty, 1.0, total)
    entropy = tl.log(total) - tl.sum(weights * tl.where(weights > 0, below, 0.0), 1) / total
    tl.store(Masses + row * WIDTH + blocks, tl.where(is_empty, float("-inf"), top + tl.log(total)), blocks < WIDTH)
    tl.store(Entropies + row * WIDTH + blocks, entropy, blocks < WIDTH)


@triton.jit
def _gumbel(seed, counters):
    """Return the noise of `plain_draw`, from SplitMix64."""
    bits = seed.to(tl.uint64) + counters.to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    uniform = (((bits ^ (bits >> 31)) >> 12).to(tl.float64) + 0.5) / 4503599627370496  # 2 ** 52
    return -tl.log(-tl.log(uniform))


@triton.jit
def choose_tokens(
    Logits,
    Masses,
    Seeds,
    Positions,
    Tokens,
    temperature,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
):
    """Draw a block, and then a token in it."""
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, LANES)
    seed = tl.load(Seeds + row)
    counters = tl.load(Positions + row) * (2 * WIDTH) + 1 + lanes
    masses = tl.load(Masses + row * WIDTH + lanes, lanes < WIDTH, float("-inf"))
    block = tl.argmax(masses.to(tl.float64) + _gumbel(seed, counters), 0)
    tokens = block * WIDTH + lanes
    exists = (lanes < WIDTH) & (tokens < VOCABULARY)
    scores = tl.load(Logits + row * VOCABULARY + tokens, exists, float("-inf")).to(tl.float32) / temperature
    token = block * WIDTH + tl.argmax(scores.to(tl.float64) + _gumbel(seed, counters + WIDTH), 0)
    tl.store(Tokens + row, tl.minimum(token, VOCABULARY - 1))  # logits that are NaN must still give a token


@triton.jit
def score_tokens(
    Logits,
    Masses,
    Entropies,
    Tokens,
    Scores,  # [rows, 3]: the token's log-probability, the row's entropy, and its log-sum-exp
    temperature,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, LANES)
    masses = tl.load(Masses + row * WIDTH + lanes, lanes < WIDTH, float("-inf"))
    top = tl.max(masses, 0)
    total = top + tl.log(tl.sum(tl.exp(masses - top), 0))
    shares = tl.exp(masses - total)
    surprises = tl.load(Entropies + row * WIDTH + lanes, lanes < WIDTH, 0.0) + tl.where(shares > 0, total - masses, 0.0)
    chosen = tl.load(Logits + row * VOCABULARY + tl.load(Tokens + row)).to(tl.float32) / temperature
    tl.store(Scores + row * 3, chosen - total)
    tl.store(Scores + row * 3 + 1, tl.sum(shares * surprises, 0))
    tl.store(Scores + row * 3 + 2, total)


@triton.jit
def logit_gradients(
    Logits,
    Tokens,
    Scores,
    ByScores,  # [rows, 2]
    ByLogits,  # may be `Logits`
    temperature,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
):
    """By a logit of probability p, log p(token) has the slope [is the token] - p, and the entropy H -p (log p + H)."""
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * LANES + tl.arange(0, LANES)
    exists = tokens < VOCABULARY
    total = tl.load(Scores + row * 3 + 2)
    scores = tl.load(Logits + row * VOCABULARY + tokens, exists, 0.0).to(tl.float32) / temperature
    logprobs = tl.where(exists, scores - total, 0.0)
    by_logprob = tl.load(ByScores + row * 2)
    by_entropy = tl.load(ByScores + row * 2 + 1)
    factor = by_logprob + by_entropy * (logprobs + tl.load(Scores + row * 3 + 1))
    gradient = tl.where(tokens == tl.load(Tokens + row), by_logprob, 0.0) - tl.exp(logprobs) * factor
    tl.store(ByLogits + row * VOCABULARY + tokens, gradient.to(ByLogits.dtype.element_ty), exists)
