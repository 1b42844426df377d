import math
import time

import pytest
import tiny
import torch

from align_mol import AlignMolError
from align_mol.pipeline import open_job
from align_mol.policy import server
from align_mol.rewards import rubric
from align_mol.rewards.base import Replies

TEXTS = ["aaa", "a longer reply", ""]


def scores(config, settings, texts=TEXTS):
    config["objectives"] = {"a": {"rubric": {"question": "Is it good?"} | settings}}
    with open_job(config) as job:
        return job.reward_model("a")(Replies(job, [job.chat.exchange(tiny.user("hi"), texts)])).tolist()


def answering(**chances):
    top = [{"token": token, "logprob": math.log(chance)} for token, chance in chances.items()]
    return 200, {"choices": [{"logprobs": {"content": [{"top_logprobs": top}]}}]}


@pytest.mark.parametrize("answers", ["01", "123"])
def test_a_local_model_gives_the_log_odds_of_its_expected_answer(config, tmp_path, answers):
    network, chat = tiny.model("qwen3"), tiny.chat(500)
    config["sampling"]["max_new_tokens"] = 20
    found = scores(config, {"answers": list(answers), "model": tiny.save(tmp_path / "judge", network)})
    settings = rubric.Rubric(question="Is it good?", answers=list(answers))
    for text, score in zip(TEXTS, found, strict=True):
        logits = network(torch.tensor([chat.prompt(rubric._question(settings, tiny.user("hi"), text))])).logits[0, -1]
        expected = logits[chat.tokenizer.convert_tokens_to_ids(list(answers))].softmax(0) @ torch.linspace(
            0, 1, len(answers)
        )
        assert score == pytest.approx(expected.logit().item(), abs=1e-4)
    with pytest.raises(AlignMolError, match="'No' is more than one token"):
        scores(config, {})


def test_a_server_is_asked_a_few_at_a_time_and_again_when_busy(config, mock_server, monkeypatch):
    monkeypatch.setattr(server, "RETRIES", server.RETRIES.new(backoff_factor=0))
    monkeypatch.setenv("JUDGE_KEY", "secret")
    monkeypatch.setenv("OPENAI_API_KEY", "not for this server")
    keys, active, most = [], [], []

    def answer(body, headers):
        keys.append(headers["Authorization"])
        if len(keys) == 1:
            return 503, {}
        active.append(None)
        time.sleep(0.02)
        most.append(len(active))
        active.pop()
        return answering(Yes=0.3, yes=0.3, No=0.2, Maybe=0.1) if "aaa" in str(body) else answering(No=0.9, The=0.01)

    endpoint = {"url": mock_server(answer), "model": "m", "concurrency": 2}
    found = scores(config, {"server": endpoint | {"api_key_env": "JUDGE_KEY"}}, ["aaa", *"bcdef"])
    assert found == pytest.approx([math.log(3)] + [-math.log(90)] * 5)
    assert (keys, max(most)) == (["Bearer secret"] * 7, 2)
    scores(config, {"server": endpoint}, ["b"])
    assert keys[-1] is None


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, {"error": "bad key"}), "status 401.*bad key"),
        ((503, {}), "No answer from"),
        ((200, {"choices": [{"logprobs": None}]}), "no token probabilities"),
        (answering(**{"<think>": 1.0}), "without thinking"),
    ],
)
def test_a_server_that_cannot_judge_stops_the_run_with_the_cause(config, mock_server, monkeypatch, response, message):
    monkeypatch.setattr(server, "RETRIES", server.RETRIES.new(backoff_factor=0))
    with pytest.raises(AlignMolError, match=message):
        scores(config, {"server": {"url": mock_server(lambda *_: response), "model": "m"}})
