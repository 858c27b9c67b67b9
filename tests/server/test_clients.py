"""What lm-evaluation-harness asks of a server, in its order."""

from tests.server.serving import TEXT


def test_the_harness_scores_a_continuation_with_no_tokenizer_of_its_own(served, llm):
    def encode(text):
        body = {"prompt": text, "add_special_tokens": False}
        return served.http.post("/tokenize", json=body).json()["tokens"]

    info = served.http.get("/tokenizer_info").json()
    [end] = encode(info["eos_token"])
    assert end in llm.tokenizer.end_tokens
    assert "add_generation_prompt" in info["chat_template"]
    prompts = [encode("Hello world"), encode("Hello there, world")]
    body = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    reply = served.http.post(TEXT, json={"model": "any", "prompt": prompts, **body}).json()
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        scores, rivals = (choice["logprobs"][key] for key in ("token_logprobs", "top_logprobs"))
        assert len(scores) == len(prompt) + 1
        assert all(a <= max(b.values()) for a, b in zip(scores[1:], rivals[1:], strict=True))
