import threading
from dataclasses import replace
from itertools import count, islice

import pytest

from tests.generation import plain
from tests.generation.fake_server import Refusal, chat_reply, completions, serve
from tests.generation.plain import QUESTIONS
from thinkless_trl import HybridModel, ThinklessError
from thinkless_trl.generation.sampling import Request, Sampling


def chat_model(server, **options):
    return HybridModel.from_pretrained("served", server_url=server.url, server_api="chat", **options)


def echo(body):
    return chat_reply({"content": body["messages"][-1]["content"]})


@pytest.mark.parametrize("dialect", ["vllm", "llama.cpp"])
@pytest.mark.parametrize("kind", ["hybrid", "ordinary"])
def test_a_server_gives_the_local_answers(hybrid_folder, tmp_path, dialect, kind):
    parts = plain.load(hybrid_folder) if kind == "hybrid" else plain.load_ordinary(hybrid_folder)
    for part in parts:
        part.save_pretrained(tmp_path)
    local = HybridModel.from_model(*parts)
    cases = [{"max_new_tokens": 30}, {"max_new_tokens": 1}]
    cases += [{"mode": "short"}, {"threshold": 0, "max_new_tokens": 4}] if kind == "hybrid" else []
    with serve(completions(*parts, dialect)) as server:
        remote = HybridModel.from_pretrained(tmp_path, server_url=server.url)
        for case in cases:
            expected = local.generate(QUESTIONS[:2], temperature=0, **case)
            _, *pieces, streamed = remote.stream(QUESTIONS[0], temperature=0, **case)
            answers = [*remote.generate(QUESTIONS[:2], temperature=0, **case), streamed]
            for answer, twin in zip(answers, expected + expected[:1], strict=True):
                assert answer == replace(twin, think_probability=pytest.approx(twin.think_probability, abs=1e-5))
            assert (f"<{streamed.mode}>" if kind == "hybrid" else "") + "".join(pieces) == streamed.text
        if kind == "hybrid":
            assert remote.think_probability(QUESTIONS) == pytest.approx(local.think_probability(QUESTIONS), abs=1e-5)


def test_requests_leave_nothing_to_the_servers_defaults_and_fit_its_context(hybrid_folder):
    cards = [{"id": "other"}, {"id": "mine", "root": str(hybrid_folder), "max_model_len": 9}]
    with serve(completions(*plain.load(hybrid_folder), "vllm", context=9), cards) as server:
        model = HybridModel.from_pretrained(hybrid_folder, server_url=server.url.removesuffix("/v1"), concurrency=1)
        assert [answer.tokens for answer in model.generate(["1+1"] * 2, "think", top_p=0.5, seed=0)] == [4, 4]
    odds, first, _, second = (body for _, body in server.seen if body)
    assert (odds["temperature"], odds["top_p"], odds["top_k"], odds["min_p"]) == (1, 1, -1, 0)
    assert (first["model"], first["top_p"], first["top_k"], first["repetition_penalty"]) == ("mine", 0.5, -1, 1)
    assert first["seed"] != second["seed"]


def test_a_server_without_logprobs_is_an_error_not_a_guess(hybrid_folder):
    with serve(lambda _: {"choices": [{"text": "x"}]}) as server, pytest.raises(ThinklessError, match="neither"):
        HybridModel.from_pretrained(hybrid_folder, server_url=server.url).think_probability(["1"])


@pytest.mark.parametrize(
    ("message", "text", "mode", "answer"),
    [
        ({"content": "\\boxed{1}"}, "\\boxed{1}", None, "1"),
        ({"reasoning": "hm", "content": "\\boxed{1}"}, "<think>\nhm</think>\\boxed{1}", "think", "1"),
        ({"reasoning_content": "\\boxed{1}", "content": None}, "<think>\n\\boxed{1}", "think", None),
        ({"content": "hm</think>\\boxed{1}"}, "<think>\nhm</think>\\boxed{1}", "think", "1"),
        ({"reasoning": "<short>\n\\boxed{1}", "content": None}, "<short>\n\\boxed{1}", "short", "1"),
    ],
)
def test_the_chat_endpoint_puts_reasoning_back(message, text, mode, answer):
    def reply(body):
        if not body.get("stream"):
            return chat_reply(message)
        deltas = [{"choices": [{"delta": {key: letter}}]} for key, value in message.items() for letter in value or ""]
        return [*deltas, {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": {"completion_tokens": 7}}]

    with serve(reply) as server:
        model = chat_model(server)
        [whole], [*_, streamed] = model.generate(["q"]), model.stream("q")
        with pytest.raises(ThinklessError, match="cannot set the mode"):
            model.generate(["q"], "think")
    assert whole == streamed and (whole.text, whole.mode, whole.answer, whole.tokens) == (text, mode, answer, 7)


def test_a_limit_beyond_the_context_is_left_to_the_chat_server():
    def reply(body):
        if "max_tokens" in body:
            raise Refusal(400, "max_tokens=32768 cannot be greater than max_model_len=4096.")
        return chat_reply({"content": "cut"}, "length")

    with serve(reply) as server:
        assert chat_model(server).generate(["q"])[0].truncated


def test_requests_overlap_up_to_the_bound_and_are_read_lazily():
    together, numbers = threading.Barrier(3), count()

    def reply(body):
        if int(body["messages"][0]["content"]) < 3:
            together.wait(10)
        return echo(body)

    with serve(reply) as server:
        answers = chat_model(server, concurrency=3).sampler.sample((Request(str(n)) for n in numbers), Sampling())
        assert all(answer.text == str(index) for index, answer in islice(answers, 5))
        assert next(numbers) == 7 and not together.broken


def test_passing_errors_are_retried_and_a_refusal_loses_no_answer():
    failures = iter([503, 429])

    def reply(body):
        if body["messages"][0]["content"] == "bad":
            raise Refusal(400, "no such thing")
        if status := next(failures, None):
            raise Refusal(status, "busy")
        return echo(body)

    texts = []
    with serve(reply) as server, pytest.raises(ThinklessError, match="no such thing"):
        for _, answer in chat_model(server).sampler.sample(map(Request, ["bad", "a", "b"]), Sampling()):
            texts.append(answer.text)
    assert sorted(texts) == ["a", "b"]


def test_an_aborted_answer_and_an_unknown_model_are_errors():
    with serve(lambda _: chat_reply({"content": "half"}, "abort")) as server:
        with pytest.raises(ThinklessError, match="broke off"):
            chat_model(server).generate(["q"])
        with pytest.raises(ThinklessError, match="one of: served"):
            chat_model(server, served_model_name="typo")


@pytest.mark.parametrize(
    ("environment", "sent"),
    [({}, "none"), ({"THINKLESS_API_KEY": "mine"}, "mine"), ({"OPENAI_BASE_URL": "{url}"}, "for-openai")],
)
def test_openais_key_goes_only_to_its_own_server(monkeypatch, environment, sent):
    for name in ("OPENAI_BASE_URL", "THINKLESS_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with serve(echo) as server:
        for name, value in (environment | {"OPENAI_API_KEY": "for-openai", "OPENAI_ADMIN_KEY": "admin"}).items():
            monkeypatch.setenv(name, value.format(url=server.url))
        chat_model(server).generate(["q"])
    assert {headers["authorization"] for headers, _ in server.seen} == {f"Bearer {sent}"}
