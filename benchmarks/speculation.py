"""Tokens a second with speculation on and off, alternated, and a check that the tokens are equal.

python benchmarks/speculation.py MODEL [--draft-model MODEL] [--rounds 5] [WORKLOAD...]
"""

import argparse
import statistics
import time

from dunnock import LLM, SamplingParams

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


def workloads(llm: LLM) -> dict[str, list[tuple[list[list[int]], list[SamplingParams]]]]:
    """Each is a list of calls, made one after another."""

    def prompt(text: str) -> list[int]:
        return llm.model.chat_template.encode([{"role": "user", "content": text}])

    def sampled(seed: int, tokens: int) -> SamplingParams:
        return SamplingParams(seed=seed, temperature=0.7, max_tokens=tokens)

    many = [prompt(question) for question in QUESTIONS * 4]
    return {
        "copy": [([prompt(COPY)], [SamplingParams(temperature=0, max_tokens=160)])],
        "chat": [([many[i]], [sampled(i, 100)]) for i in range(4)],
        "4-streams": [(many[:4], [sampled(i, 100) for i in range(4)])],
        "16-streams": [(many, [sampled(i, 48) for i in range(16)])],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--draft-model")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_intermixed_args()
    off = LLM(arguments.model, speculate="off")
    if arguments.draft_model:
        on = LLM(arguments.model, draft_model=arguments.draft_model)
    else:
        on = LLM(arguments.model, speculate="ngram")

    print("workload      off      on  ratio: median (range)   drafts kept")
    for name, calls in workloads(off).items():
        if arguments.workloads and name not in arguments.workloads:
            continue
        rates: dict[LLM, list[float]] = {off: [], on: []}
        before = on.stats()
        for index in range(1 + arguments.rounds):  # the first warms up, and caches the prompts
            seconds, answers = dict.fromkeys(rates, 0.0), {llm: [] for llm in rates}
            for call in calls:
                for llm in (off, on) if index % 2 else (on, off):
                    started = time.perf_counter()
                    answers[llm] += [each.token_ids for each in llm.generate(*call)]
                    seconds[llm] += time.perf_counter() - started
            if answers[on] != answers[off]:
                raise SystemExit(f"{name}: speculation changed the tokens")
            for llm in rates if index else ():
                rates[llm].append(sum(map(len, answers[llm])) / seconds[llm])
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
