"""The released commands, flags, routes and request fields. A release may only add to these."""

import pytest

from dunnock.cli.app import app
from tests.contexts import tiny_folder
from tests.server.serving import serving

MODEL = "--backend --device --precision --threads --max-model-len --kv-type --adapter"
ENGINE = f"{MODEL} --max-concurrent --kv-cache-tokens"
LLM = f"{ENGINE} --speculate --draft-model --prefix-cache-dir --prefix-cache-gb"
LLM += " --mmproj --max-image-tokens"
JOB = "--pooler-config --ray --replicas"
ANSWER = """--system --max-tokens --min-tokens --temperature --top-k --top-p --min-p --seed --stop
    --stop-token-ids --ignore-eos --repetition-penalty --presence-penalty --frequency-penalty
    --logit-bias --json-schema --regex --choices --grammar --tools --tool-choice --think
    --no-think --reasoning-effort --config --image"""
COMMANDS = {
    "run MODEL PROMPT": f"{LLM} {ANSWER} --file --raw --json --n --logprobs --prompt-logprobs",
    "chat MODEL": f"{LLM} {ANSWER} --no-history",
    "serve MODEL...": f"""{LLM} {JOB} --config --host --port --api-key --allowed-host --cors-origin
        --max-body-bytes --drain-seconds --max-queue-size --truncate --strict
        --stream-tool-calls --on-demand --models-dir --keep-alive --max-memory-gb
        --allow-pull""",
    "embed MODEL FILE": f"""{ENGINE} {JOB} --output -o --format --column --separator --encoding
        --truncate --truncate-prompt-tokens --prompt-name --prompt --dimensions --normalize
        --no-normalize""",
    "batch MODEL IN": f"""{LLM} {JOB} --output -o --prompt --system --format --separator --encoding
        --max-tokens --min-tokens --temperature --top-k --top-p --min-p --seed --stop
        --stop-token-ids --ignore-eos --repetition-penalty --presence-penalty --frequency-penalty
        --logit-bias --json-schema --regex --choices --grammar --think --no-think
        --reasoning-effort""",
    "bench MODEL": f"{MODEL} --prompt --generate --depth --batch --json --profile",
    "perplexity MODEL FILE": f"{MODEL} --base --chunk-size --chunks --json",
    "info MODEL": "--json",
    "pull MODEL": "--backend",
    "list": "--models-dir --config --json",
    "rm MODEL...": "--yes -y",
    "ps": "--host --port --api-key --json",
    "quantize MODEL OUT": "--type --calibration --calibration-tokens --imatrix --adapter --pure "
    "--threads",
}

SAMPLING = "model temperature top_k top_p min_p seed priority stream stream_options user"
GENERATING = f"""{SAMPLING} max_tokens min_tokens n stop stop_token_ids ignore_eos logit_bias
    repetition_penalty presence_penalty frequency_penalty logprobs prompt_logprobs echo
    response_format json_schema regex choices grammar truncate_prompt_tokens cache_prompt
    skip_special_tokens use_beam_search repeat_penalty stop_sequences n_predict num_predict
    max_new_tokens guided_json guided_regex guided_choice guided_grammar guided_decoding_backend
    id_slot keep_alive num_gpu request_id metadata client_metadata include_stop_str_in_output
    typical_p tfs_z length_penalty mirostat dry_multiplier xtc_probability n_probs"""
TURN = """tools tool_choice parallel_tool_calls chat_template_kwargs metadata prompt_cache_key
    prompt_cache_options prompt_cache_retention safety_identifier service_tier store"""
POOLING = """model truncate_prompt_tokens prompt_name prompt use_activation normalize softmax
    activation priority user add_special_tokens truncate truncation_direction keep_alive
    request_id"""
SCORE = f"{POOLING} similarity dimensions text_1 text_2 queries documents items data_1 data_2"
RERANK = f"""{POOLING} similarity dimensions query documents top_n return_documents rank_fields
    texts raw_scores max_tokens_per_doc top_k return_text"""
MESSAGES = """model messages system max_tokens stream temperature top_k top_p stop_sequences tools
    tool_choice thinking output_config output_format metadata service_tier speed inference_geo
    cache_control diagnostics context_management betas anthropic_beta anthropic_version
    user_profile_id workspace_id container mcp_servers thread"""
OLLAMA = "model name options keep_alive truncate"
OLLAMA_TURN = f"{OLLAMA} stream format think logprobs top_logprobs shift"
POSTS = {
    "/v1/chat/completions": f"""{GENERATING} {TURN} messages max_completion_tokens top_logprobs
        reasoning_effort prediction add_generation_prompt continue_final_message function_call
        functions modalities verbosity add_special_tokens""",
    "/v1/completions": f"{GENERATING} prompt best_of add_special_tokens suffix",
    "/v1/responses": f"""{SAMPLING} {TURN} input instructions max_output_tokens text reasoning
        background conversation include previous_response_id top_logprobs truncation
        client_metadata prompt""",
    "/v1/embeddings": f"{POOLING} input dimensions encoding_format",
    "/embed": f"{POOLING} inputs input dimensions",
    "/pooling": f"{POOLING} input dimensions encoding_format task layer",
    "/classify": f"{POOLING} input",
    "/entities": """model input inputs truncate_prompt_tokens truncate priority user keep_alive
        request_id add_special_tokens truncation_direction aggregation_strategy""",
    **dict.fromkeys(("/score", "/v1/score"), SCORE),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), RERANK),
    "/tokenize": """model prompt messages add_special_tokens add_generation_prompt
        chat_template_kwargs tools return_token_strs continue_final_message content add_special
        parse_special with_pieces""",
    "/detokenize": "model tokens",
    **dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens"), MESSAGES),
    "/api/chat": f"{OLLAMA_TURN} messages tools",
    "/api/generate": f"{OLLAMA_TURN} prompt system suffix raw context images template",
    "/api/embed": f"{OLLAMA} input dimensions",
    "/api/embeddings": f"{OLLAMA} prompt dimensions",
    "/api/show": "model name verbose options",
    "/api/pull": "model name stream insecure username password",
}
POSTS |= {path.removeprefix("/v1"): fields for path, fields in POSTS.items()}
# `/engine` is provisional.
GETS = "/ /docs /openapi.json /health /metrics /tokenizer_info /v1/models /v1/models/tiny /models"
GETS += " /api/tags /api/ps /api/version"


@pytest.mark.parametrize("usage", COMMANDS)
def test_a_command_keeps_its_arguments_and_flags(usage):
    name, *arguments = usage.split()
    parameters = app.get_command(None, name).params
    names = [each.metavar for each in parameters if each.param_type_name == "argument"]
    assert [name.strip("[]") for name in names] == arguments
    flags = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    assert {flag for flag in flags if flag.startswith("-")} == set(COMMANDS[usage].split())


def test_the_server_keeps_its_routes_and_their_fields():
    with serving(tiny_folder()) as served:
        for path in GETS.split():
            assert served.http.get(path).status_code == 200, path
        document = served.http.get("/openapi.json").json()
    found = {}
    for path, methods in document["paths"].items():
        if "post" in methods:
            body = methods["post"]["requestBody"]["content"]["application/json"]["schema"]
            schema = document["components"]["schemas"][body["$ref"].rpartition("/")[2]]
            found[path] = set(schema["properties"])
    assert found == {path: set(fields.split()) for path, fields in POSTS.items()}
