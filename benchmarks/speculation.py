"""Tokens a second with speculation on and off, and a check that the tokens are equal.

python benchmarks/speculation.py MODEL [--speculate mtp] [--draft-model MODEL] [WORKLOAD...]

Both sides share one loaded model, and take turns step by step, so a drift in the machine's speed
reaches both alike. From round to round they swap contexts, and which goes first. With --control
neither side speculates, which shows the method's own error.
"""

import argparse
import math
import random
import statistics
import time
from collections.abc import Callable
from itertools import count

import numpy as np

from dunnock import Model, ModelConfig, SamplingParams, Scheduler
from dunnock.core.sequences import Rows
from dunnock.engine.generation import Generation
from dunnock.engine.stats import StepReport
from dunnock.llm.drafting import build_speculation
from dunnock.llm.sizing import build_context

PASSAGE = (
    "The harbour at Eastwick was built in 1884, after a winter storm carried away the old wooden "
    "pier. Its two stone arms enclose eleven acres of water, deep enough for fishing boats at any "
    "tide. For sixty years the herring fleet landed its catch here, and the women of the town "
    "packed it in salt for markets across the sea. When the shoals moved north, the sheds stood "
    "empty until a boat builder took the largest of them. Today the harbour shelters about forty "
    "small craft, a lifeboat and a ferry, which leaves for the islands twice a day in summer. "
    "Visitors can climb the lighthouse at the end of the northern arm, and on a clear morning "
    "they may see seals resting on the sandbank beyond the channel."
)
COPY = (
    f"Text:\n{PASSAGE}\n\nRepeat the text above word for word, "
    "but change 1884 to 1902 and Eastwick to Northby."
)
QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Give me advice for a first job interview.",
    "What should I cook for six people on a cold evening?",
]
LEAST_ROUNDS = 6

Requests = list[tuple[list[int], SamplingParams]]


def workloads(model: Model) -> dict[str, Callable[[int], Requests]]:
    """Each gives the requests of a round, from its number."""

    def prompt(text: str) -> list[int]:
        return model.chat_template.encode([{"role": "user", "content": text}])

    def chats(streams: int, tokens: int) -> Callable[[int], Requests]:
        return lambda number: [
            (
                prompt(QUESTIONS[seed % len(QUESTIONS)]),
                SamplingParams(seed=seed, temperature=0.7, max_tokens=tokens),
            )
            for seed in range(number * streams, (number + 1) * streams)
        ]

    def misses(streams: int, tokens: int) -> Callable[[int], Requests]:
        """Random letters after random letters: nearly every pair has come before, in vain."""
        letters = model.tokenizer.encode(" b c d f g h j k l m n p q r s t", add_special=False)
        text = random.Random(0).choices(letters, k=513)
        # At this temperature the bias counts, and the model's own logits hardly do.
        options = {"temperature": 20, "top_k": len(letters), "top_p": 1, "max_tokens": tokens}
        bias = dict.fromkeys(letters, 100)
        return lambda number: [
            (text, SamplingParams(seed=seed, logit_bias=bias, **options))
            for seed in range(number * streams, (number + 1) * streams)
        ]

    return {
        "copy": lambda number: [(prompt(COPY), SamplingParams(temperature=0, max_tokens=160))],
        "chat": chats(1, 64),
        "misses": misses(1, 32),
        "4-streams": chats(4, 32),
        "4-misses": misses(4, 32),
        "16-streams": chats(16, 16),
    }


def script_answers(model: Model) -> None:
    """Random weights copy nothing. So each token is sampled as usual, and then replaced by the next
    one of the right answer to `COPY`.
    """
    right = PASSAGE.replace("1884", "1902").replace("Eastwick", "Northby")
    tokens = [*model.tokenizer.encode(right, add_special=False), min(model.tokenizer.end_tokens)]
    extend = Generation._extend

    def scripted(job: Generation, rows: Rows, report: StepReport) -> object:
        token = tokens[len(job.status.generated_tokens)]
        return extend(job, Rows(rows.values, np.broadcast_to(token, rows.values.shape)), report)

    Generation._extend = scripted


def race(sides: list[Scheduler], requests: Requests) -> tuple[int, list[float]]:
    """Always step the side that has fewer tokens. The tokens of one, and the seconds of each."""
    running = [[side.submit(*request) for request in requests] for side in sides]
    seconds, tokens, last = [0.0, 0.0], [0, 0], 1
    while busy := [i for i in (1 - last, last) if not sides[i].is_idle]:
        last = min(busy, key=tokens.__getitem__)
        started = time.perf_counter()
        sides[last].step()
        seconds[last] += time.perf_counter() - started
        tokens[last] = sum(len(request.generated_tokens) for request in running[last])
    first, second = ([each.generated_tokens for each in side.drain_completed()] for side in sides)
    if sorted(first) != sorted(second):
        raise SystemExit("speculation changed the tokens")
    return tokens[0], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--speculate", default="auto", choices=["auto", "mtp", "ngram"])
    parser.add_argument("--draft-model")
    parser.add_argument("--seconds", type=float, default=15, help="for each workload")
    parser.add_argument("--control", action="store_true")
    parser.add_argument("--scripted", action="store_true", help="for random weights: only `copy`")
    arguments = parser.parse_intermixed_args()
    model = ModelConfig().load(arguments.model)
    known = workloads(model)
    if arguments.scripted:
        script_answers(model)
        known = {"copy": known["copy"]}
    if unknown := set(arguments.workloads) - known.keys():
        parser.error(f"there is no workload {min(unknown)}, only {', '.join(known)}")
    contexts = [build_context(model, 16, 8192, "auto") for _ in range(2)]
    off, on = ([Scheduler(context) for context in contexts] for _ in range(2))
    speculations = [  # a head reads the cache of one context
        build_speculation(context, arguments.speculate, arguments.draft_model)
        for context in ([] if arguments.control else contexts)
    ]
    for scheduler, speculation in zip(on, speculations, strict=False):
        scheduler._batcher.policy.speculation = speculation

    def drafts() -> tuple[int, int]:
        stats = [scheduler.stats() for scheduler in on]
        return sum(s.accepted_draft_tokens for s in stats), sum(s.draft_tokens for s in stats)

    def round_ms() -> float:
        """What a draft model or a head has lately taken to draft one token for each stream."""
        drafters = [drafter for each in speculations for drafter in each._drafters]
        return 1000 * max((drafter.seconds for drafter in drafters), default=0)

    print("workload       off      on  ratio (2 std errors)    rounds  ms a draft  drafts kept")
    for name in arguments.workloads or known:
        for number in range(len(QUESTIONS)):  # caches the prompts
            brief = SamplingParams(max_tokens=2, temperature=0)
            race([off[0], on[1]], [(tokens, brief) for tokens, _ in known[name](number)])
        rounds, before, end = [], drafts(), time.perf_counter() + arguments.seconds
        for number in count():
            if number >= LEAST_ROUNDS and time.perf_counter() > end:
                break
            swap, order = number % 2, 1 if number // 2 % 2 else -1
            tokens, seconds = race([off[swap], on[1 - swap]][::order], known[name](number))
            rounds.append((tokens, *seconds[::order]))
        tokens, plain, drafted = map(sum, zip(*rounds, strict=True))
        ratio = plain / drafted
        spread = statistics.stdev(slow - ratio * fast for _, slow, fast in rounds)
        error = 2 * spread * math.sqrt(len(rounds)) / drafted  # of a ratio of two sums
        kept, made = (now - then for now, then in zip(drafts(), before, strict=True))
        print(
            f"{name:<10} {tokens / plain:7.1f} {tokens / drafted:7.1f}  {ratio:.3f} "
            f"({ratio - error:.3f} to {ratio + error:.3f})  {len(rounds):6}  "
            f"{round_ms():10.2f}  {kept} of {made}",
            flush=True,
        )


if __name__ == "__main__":
    main()
