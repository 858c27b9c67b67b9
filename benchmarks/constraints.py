"""Throughput of concurrent streams under a JSON Schema, against the same with no constraint.

    python benchmarks/constraints.py MODEL

The two kinds of run alternate. Every answer has the same prompt length and number of tokens in
both, and every prompt is in the prefix cache. One schema forces many tokens, and one lets the model
choose each key. The last forces almost none: each of its tokens costs a mask and saves nothing.
"""

import argparse
import statistics
import time

from dunnock import LLM, SamplingParams

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "city": {"type": "string"},
        "is_student": {"type": "boolean"},
    },
    "required": ["name", "age", "city", "is_student"],
}
SCHEMAS = {
    "records": {"type": "array", "items": PERSON, "minItems": 100},
    "records with optional keys": {
        "type": "array",
        "items": PERSON | {"required": ["name"]},
        "minItems": 100,
    },
    "free text": {"type": "array", "items": {"type": "string"}, "minItems": 1000},
}


def tokens_per_second(llm: LLM, prompts: list[list[int]], tokens: int, schema: object) -> float:
    params = [
        SamplingParams(max_tokens=tokens, ignore_eos=schema is None, seed=seed, json_schema=schema)
        for seed in range(len(prompts))
    ]
    start = time.perf_counter()
    answers = llm.generate(prompts, params)
    seconds = time.perf_counter() - start
    assert all(len(answer.token_ids) == tokens for answer in answers)
    return tokens * len(answers) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    with LLM(options.model, max_concurrent=options.streams, speculate="off") as llm:
        prompts = [
            llm.model.chat_template.encode(
                [{"role": "user", "content": f"Describe the people of village {i} in JSON."}]
            )
            for i in range(options.streams)
        ]
        cases = {"unconstrained": None, **SCHEMAS}
        for schema in cases.values():
            tokens_per_second(llm, prompts, 8, schema)
        rounds = [
            {name: tokens_per_second(llm, prompts, options.tokens, s) for name, s in cases.items()}
            for _ in range(options.rounds)
        ]
    for name in cases:
        speed = statistics.median(each[name] for each in rounds)
        shares = [each[name] / each["unconstrained"] for each in rounds]
        print(
            f"{name:14} {speed:6.0f} tokens/s  {statistics.median(shares):4.0%}"
            f"  ({min(shares):.0%} to {max(shares):.0%})"
        )


if __name__ == "__main__":
    main()
