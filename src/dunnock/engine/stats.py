"""What a scheduler tells of its work."""

from dataclasses import dataclass, field

from dunnock.engine.status import BatchRequest


@dataclass(frozen=True, kw_only=True)
class SchedulerStats:
    # Since the scheduler was made. Each of a request's `n` choices counts as a request.
    total_requests: int = 0
    total_completed: int = 0
    total_failed: int = 0  # not counting those cancelled
    total_cancelled: int = 0
    total_prompt_tokens: int = 0  # of requests that have started
    total_tokens_generated: int = 0
    total_steps: int = 0
    cache_hits: int = 0  # requests that found some of their prompt in the prefix cache
    cache_hit_tokens: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    # Now.
    queue_depth: int
    active_count: int  # prefilling or decoding
    decoding_count: int
    kv_used_tokens: int
    kv_cached_tokens: int  # in the prefix cache and held by no request
    kv_capacity_tokens: int


@dataclass(slots=True)
class StepReport:
    """The timings of one step, in seconds, and the requests that ended since the last report."""

    seconds: float = 0.0  # of the forward pass
    tokens: int = 0  # in the forward pass
    first_token_waits: list[float] = field(default_factory=list)
    token_gaps: list[float] = field(default_factory=list)
    finished: list[BatchRequest] = field(default_factory=list)
