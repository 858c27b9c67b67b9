"""Tokens a second with speculation on and off, alternated, and a check that the tokens are equal.

python benchmarks/speculation.py MODEL [--draft-model MODEL] [--rounds 5] [WORKLOAD...]
"""

import argparse
import statistics
import time

from dunnock import Model, ModelConfig, SamplingParams
from dunnock.engine.hosted import HostedScheduler as Scheduler
from dunnock.llm.drafting import build_drafter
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


def workloads(model: Model) -> dict[str, list[tuple[list[list[int]], list[SamplingParams]]]]:
    """Each is a list of calls, made one after another."""

    def prompt(text: str) -> list[int]:
        return model.chat_template.encode([{"role": "user", "content": text}])

    def sampled(seed: int, tokens: int) -> SamplingParams:
        return SamplingParams(seed=seed, temperature=0.7, max_tokens=tokens)

    many = [prompt(question) for question in QUESTIONS * 4]
    return {
        "copy": [([prompt(COPY)], [SamplingParams(temperature=0, max_tokens=160)])],
        "chat": [([many[i]], [sampled(i, 100)]) for i in range(4)],
        "4-streams": [(many[:4], [sampled(i, 100) for i in range(4)])],
        "16-streams": [(many, [sampled(i, 48) for i in range(16)])],
    }


def answer(
    scheduler: Scheduler, prompts: list[list[int]], params: list[SamplingParams]
) -> list[list[int]]:
    requests = [scheduler.submit(*pair) for pair in zip(prompts, params, strict=True)]
    scheduler.run_to_completion()
    return [request.generated_tokens for request in requests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--draft-model")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_intermixed_args()
    # One context for both, so that where the weights lie in memory favours neither.
    context = build_context(ModelConfig().load(arguments.model), 16, None, "auto")
    off, on = Scheduler(context), Scheduler(context)
    speculate = "auto" if arguments.draft_model else "ngram"
    on.draft_with(build_drafter(context, speculate, arguments.draft_model))

    print("workload      off      on  ratio: median (range)   drafts kept")
    for name, calls in workloads(context.model).items():
        if arguments.workloads and name not in arguments.workloads:
            continue
        rates: dict[Scheduler, list[float]] = {off: [], on: []}
        before = on.stats()
        for index in range(1 + arguments.rounds):  # the first warms up, and caches the prompts
            seconds, answers = dict.fromkeys(rates, 0.0), {side: [] for side in rates}
            for call in calls:
                for side in (off, on) if index % 2 else (on, off):
                    started = time.perf_counter()
                    answers[side] += answer(side, *call)
                    seconds[side] += time.perf_counter() - started
            if answers[on] != answers[off]:
                raise SystemExit(f"{name}: speculation changed the tokens")
            for side in rates if index else ():
                rates[side].append(sum(map(len, answers[side])) / seconds[side])
        ratios = [fast / slow for fast, slow in zip(rates[on], rates[off], strict=True)]
        after = on.stats()
        print(
            f"{name:<10} {statistics.median(rates[off]):6.1f}  {statistics.median(rates[on]):6.1f}"
            f"  {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})  "
            f"{after.accepted_draft_tokens - before.accepted_draft_tokens} of "
            f"{after.draft_tokens - before.draft_tokens}"
        )


if __name__ == "__main__":
    main()
