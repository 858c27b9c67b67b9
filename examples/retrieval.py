"""Answer a question from a few notes: embed, rerank and answer, all on one server.

    dunnock serve sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2 \
        HuggingFaceTB/SmolLM2-135M-Instruct
    python examples/retrieval.py "What colour are a dunnock's eggs?"

No request names a model, so each route takes the one whose main task is its own.
"""

import json
import sys
import urllib.request

import numpy as np

NOTES = [
    "The dunnock lays three to five bright blue eggs in a nest low in a hedge.",
    "Dunnocks feed on the ground, on insects, spiders and small seeds.",
    "A robin defends its territory all year, and sings through the winter.",
    "Swifts eat and sleep in the air, and land only to nest.",
    "A wren's eggs are white, with reddish spots.",
]


def post(url: str, **body: object) -> dict:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def answer(question: str, server: str = "http://127.0.0.1:8000") -> tuple[str, str]:
    """The note that fits best, and the answer that the model draws from it."""
    # Vectors find candidates cheaply. A real application embeds its notes once, and stores them.
    data = post(f"{server}/v1/embeddings", input=[question, *NOTES], normalize=True)["data"]
    query, *notes = np.array([entry["embedding"] for entry in data])
    candidates = [NOTES[index] for index in np.argsort(-(notes @ query))[:3]]

    # The reranker reads the question beside each candidate, which is slower and more exact.
    [best] = post(f"{server}/rerank", query=question, documents=candidates, top_n=1)["results"]
    note = best["document"]["text"]

    messages = [{"role": "user", "content": f"{note}\n\nAnswer in one sentence: {question}"}]
    reply = post(f"{server}/v1/chat/completions", messages=messages, max_tokens=40, temperature=0)
    return note, reply["choices"][0]["message"]["content"]


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit("usage: retrieval.py QUESTION [SERVER_URL]")
    print("Note: {}\nAnswer: {}".format(*answer(*sys.argv[1:])))
