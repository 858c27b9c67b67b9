"""The public names, used as a program outside the package would."""

import inspect

import numpy as np
import pytest

import dunnock
from dunnock import LLM, ModelConfig, Priority, RequestState, SamplingParams, Scheduler, errors
from dunnock.export.quantize import write_gguf
from tests.contexts import tiny_folder

ERRORS = {
    "DunnockError": "InferenceError ModelLoaderError ContextBuilderError InvalidRequest "
    "SchedulerError",
    "InferenceError": "BatchError DecodeError SamplingError TokenToStringError "
    "StringToTokenError FfiError",
    "BatchError": "InsufficientSpace EmptyBuffer NtokTooLarge NseqTooLarge",
    "DecodeError": "NoKvCacheSlot NTokensZero",
    "TokenToStringError": "UnknownTokenType InvalidLstrip",
    "GgufLoaderError": "InvalidPath BadModel UnsupportedModel",
    "InvalidRequest": "ContextLengthExceeded",
    "SchedulerError": "QueueFull RequestNotFound",
}
OPTIONS = {
    "LLM": "backend device precision threads max_model_len max_concurrent kv_cache_tokens kv_type "
    "speculate draft_model pooler_config",
    "ModelConfig": "backend device precision threads max_model_len",
    "SamplingParams": "max_tokens min_tokens temperature top_k top_p min_p seed n stop "
    "stop_token_ids ignore_eos repetition_penalty presence_penalty frequency_penalty logit_bias "
    "logprobs prompt_logprobs json_schema regex choices grammar",
}


def test_the_tree_of_errors():
    for base, names in ERRORS.items():
        assert all(issubclass(getattr(errors, n), getattr(errors, base)) for n in names.split())
    assert issubclass(errors.InvalidRequest, ValueError)


def test_every_name_imports_and_options_are_keyword_only():
    assert all(getattr(dunnock, name).__name__ == name for name in dunnock.__all__)
    for owner, names in (OPTIONS | {"AsyncLLM": OPTIONS["LLM"]}).items():
        parameters = inspect.signature(getattr(dunnock, owner)).parameters
        assert {parameters[name].kind for name in names.split()} == {inspect.Parameter.KEYWORD_ONLY}


def test_the_three_levels_give_one_answer(tmp_path):
    path, prompt = tmp_path / "tiny.gguf", "Once upon a time"
    write_gguf(str(tiny_folder()), path, "Q8_0")
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=1)
    with LLM(path) as llm:
        answer, _ = llm.generate([prompt, "Two"], params)
        assert "".join(delta.text for delta in llm.stream(prompt, params)) == answer.text
    assert (answer.finish_reason, answer.cached_tokens, answer.tool_calls) == ("length", 0, [])
    assert [entry.token_id for entry in answer.logprobs] == answer.token_ids

    model = ModelConfig(backend="cpu", precision="auto").load_gguf(path)
    builder = model.context().with_n_ctx(2048).with_n_batch(512).with_n_seq_max(16)
    context = builder.with_kv_type("f16").build()
    assert context.inference(prompt, max_tokens=8) == answer.text
    tokens = context.str_to_tokens(prompt, add_special=True, parse_special=True)
    batch = context.new_batch(tokens=context.max_batch_len, sequences=1)
    for pos, token in enumerate(tokens):
        batch.add(token, pos, seq_ids=[0], logits=pos == len(tokens) - 1)
    context.decode(batch)
    logits = context.logits(batch.n_tokens - 1)
    assert (logits.dtype, logits.shape) == (np.float32, (320,))
    assert context.sample(batch.n_tokens - 1) == logits.argmax() == answer.token_ids[0]
    assert context.token_to_bytes(tokens[1], special=False, lstrip=1) == b"upon"
    context.clear()

    scheduler = Scheduler(context, max_concurrent=16, max_queue_size=1024)
    kept = scheduler.submit(tokens, params, priority=Priority.HIGH)
    dropped = scheduler.submit(tokens, params)
    assert (kept.state, scheduler.stats().queue_depth) == (RequestState.WAITING, 2)
    scheduler.step()
    assert (kept.state, scheduler.stats().active_count) == (RequestState.DECODING, 2)
    scheduler.cancel(dropped.id)
    scheduler.run_to_completion()
    assert (dropped.state, dropped.finish_reason) == (RequestState.FAILED, "cancelled")
    assert scheduler.get_result(kept.id).generated_tokens == answer.token_ids
    assert 0 < kept.time_to_first_token <= kept.total_latency
    assert scheduler.drain_completed() == [dropped, kept] and scheduler.is_idle
    assert (scheduler.stats().total_requests, scheduler.stats().total_tokens_generated) == (2, 9)
    with pytest.raises(errors.RequestNotFound):
        scheduler.get_result(kept.id)
