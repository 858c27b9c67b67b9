"""The page's files and the feed that it draws. The tests in web/ drive the page itself."""

import hashlib
import re
import time

from dunnock import Priority, RequestState
from dunnock.engine.stats import StepReport
from dunnock.engine.status import BatchRequest, enter
from dunnock.errors import InferenceError
from dunnock.server.activity import MOST_REQUESTS, SECONDS, Activity
from tests.server.serving import TEXT, Steps, error_of, serving, until

KEY = "sesame-123"
LIBRARY = "/web/vendor/markdown-it.esm.min.mjs"
OURS = {"x-requested-with": "dunnock"}


def feed(served):
    [model] = served.http.get("/engine").json()["models"]
    return model


def states(model):
    return [[change["state"] for change in request["states"]] for request in model["requests"]]


def test_every_file_is_served_under_a_strict_policy_and_names_no_other_host(served):
    paths = ["/"]
    for path in paths:
        reply = served.http.get(path)
        assert reply.status_code == 200, path
        policy = reply.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        if path == LIBRARY:
            continue
        assert "://" not in reply.text.replace('xmlns="http://', "")
        named = re.findall(r'"(?:web|\.)/([\w./-]+)"', reply.text)
        paths += {f"/web/{name}" for name in named} - set(paths)
    assert {"/web/style.css", "/web/engine.js", LIBRARY} < set(paths)
    for path in ("/web/", "/web/index.html", "/web/%2e%2e/app.py"):
        error_of(served.http.get(path), 404)


def test_the_markdown_library_is_as_published_and_has_its_licence(served):
    library = served.http.get(LIBRARY)
    assert library.headers["content-type"].startswith("text/javascript")
    digest = "b3f1c42a8d418fd92e2007021f87e6e38b40a235eb377636f93d30627ce5723e"
    assert hashlib.sha256(library.content).hexdigest() == digest
    release = re.search(r"markdown-it [\d.]+", library.text)[0]
    assert served.http.get("/web/vendor/LICENSES.txt").text.startswith(release)


def test_only_a_browser_that_opens_a_page_is_refused_in_html(folder):
    html = {"accept": "text/html,*/*"}
    with serving(folder, api_key=KEY) as served:
        for path in ("/", "/docs"):
            reply = served.http.get(path, headers=html, auth=("", "wrong"))
            assert reply.status_code == 401 and "API key as the password" in reply.text
            assert reply.headers["www-authenticate"].startswith("Basic")
            error_of(served.http.get(path), 401)
        error_of(served.http.get("/v1/models", headers=html), 401)


def test_the_browsers_password_opens_posts_from_the_page_alone(folder):
    with serving(folder, api_key=KEY, cors_origins=["https://app.example"]) as served:
        assert served.http.get("/").headers["www-authenticate"].startswith("Basic")
        error_of(served.http.get("/web/main.js"), 401)
        assert KEY not in served.http.get("/", auth=("", KEY)).text

        def post(**options):
            return served.http.post("/tokenize", json={"prompt": "a"}, **options)

        assert post(auth=("", KEY), headers=OURS).status_code == 200
        error_of(post(auth=("", KEY)), 401)
        error_of(post(auth=("", "wrong"), headers=OURS), 401)
        error_of(post(headers=OURS), 401)
        # Even a site that may call the server may not have the browser add its password.
        asked = {"origin": "https://app.example", "access-control-request-method": "POST"}
        preflight = served.http.options("/tokenize", headers=asked)
        assert preflight.status_code == 200
        assert "access-control-allow-credentials" not in preflight.headers


def test_the_feed_follows_requests_through_their_states_and_holds_no_text(folder):
    body = {"prompt": "Hello secret world", "max_tokens": 3, "ignore_eos": True}
    options = {"max_concurrent": 1, "speculate": "off"}  # drafts would count as computed
    with serving(folder, options) as served, Steps(served.llm) as steps:
        size = len(served.llm.tokenizer.encode(body["prompt"]))
        with served.send(TEXT, body):
            until(lambda: steps.begun == 1)
            with served.send(TEXT, body):
                until(lambda: feed(served)["waiting"] == 1)
                assert states(feed(served)) == [["waiting", "prefilling"], ["waiting"]]
                steps.allow(1)
                until(lambda: steps.begun == 2)
                now = feed(served)
                assert (now["waiting"], now["prefilling"], now["decoding"]) == (1, 0, 1)
                assert size <= now["kv_used_tokens"] < now["kv_capacity_tokens"]
                steps.allow(2)
                until(lambda: steps.begun == 4)
                steps.fault = InferenceError("a secret went wrong")
                steps.allow(1)
                until(lambda: ["waiting", "prefilling", "failed"] in states(feed(served)))
        now = feed(served)
        assert "secret" not in served.http.get("/engine").text

    assert states(now)[0] == ["waiting", "prefilling", "decoding", "completed"]
    first, second = now["requests"]
    assert (first["prompt_tokens"], first["generated_tokens"]) == (size, 3)
    assert (first["finish_reason"], second["finish_reason"]) == ("length", "error")
    ages = [change["seconds_ago"] for change in first["states"] + second["states"][1:]]
    assert ages == sorted(ages, reverse=True)
    assert sum(each["generated_tokens"] for each in now["seconds"]) == 3
    assert sum(each["computed_tokens"] for each in now["seconds"]) == size + 2
    assert now["kv_used_tokens"] == 0


def test_a_preempted_request_is_seen_to_wait_again(folder):
    body = {"prompt": [[5] * 40, [6] * 40], "max_tokens": 80, "ignore_eos": True}
    with serving(folder, {"kv_cache_tokens": 160, "speculate": "off"}) as served:
        assert served.http.post(TEXT, json=body).status_code == 200
        turn = ["waiting", "prefilling", "decoding"]
        assert states(feed(served)) == [[*turn, "completed"], [*turn, *turn, "completed"]]


def request(*changes):
    made = BatchRequest(priority=Priority.NORMAL, prompt_tokens=[1])
    for state in changes:
        enter(made, state)
    return made


def test_what_is_kept_and_sent_is_bounded(monkeypatch):
    activity, now = Activity(), time.perf_counter()
    for _ in range(3):
        ended = [request(RequestState.COMPLETED) for _ in range(MOST_REQUESTS)]
        activity.observe(StepReport(finished=ended))
    restless = request(*[RequestState.WAITING, RequestState.PREFILLING] * 1000)
    queue = [request() for _ in range(3 * MOST_REQUESTS)]
    shown = activity.requests([*queue, restless], now)
    expected = [*ended, restless, *queue[: MOST_REQUESTS - 1]]
    assert [each["id"] for each in shown] == [each.id for each in expected]
    assert max(len(each["states"]) for each in shown) < 20
    assert activity.requests([], now + 2 * SECONDS) == activity.seconds(now + 2 * SECONDS) == []

    for later in range(3 * SECONDS):
        monkeypatch.setattr(time, "perf_counter", lambda later=later: now + later)
        activity.observe(StepReport(tokens=later))
    assert len(activity.seconds(now)) == SECONDS
    assert activity.seconds(now)[-1]["computed_tokens"] == 3 * SECONDS - 1
