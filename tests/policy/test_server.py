import os
import signal
import socket
import subprocess
import sys

import pytest
import tiny
import urllib3

import align_mol
from align_mol import AlignMolError
from align_mol.storage import Shards


def length(prompts, responses):
    return [len(response.encode()) for response in responses]


@pytest.fixture
def config(config):
    return config | {"prompts": tiny.pool(6, candidates=0), "objectives": {"long": {"function": length, "hint": "H"}}}


def rows_from(config, url, model="theirs"):
    config["sampling"]["server"] = {"url": url, "model": model, "concurrency": 2}
    align_mol.pseudo_label(config)
    return list(Shards(config["output_dir"] / "pseudo_labels").rows())


def assert_scored_by_our_model(rows):
    network, chat = tiny.model(), tiny.chat()
    for row in rows:
        assert row["prompt_ids"] == chat.prompt(row["messages"])
        assert [ids[-1] != chat.end_of_turn for ids in row["candidate_ids"]] == row["cut"]
        expected = [tiny.plain_log_prob(network, row["prompt_ids"], ids).item() for ids in row["candidate_ids"]]
        assert row["base_log_probs"] == pytest.approx(expected, abs=1e-3)


def test_a_server_gets_the_hints_and_settings_and_is_asked_only_once(config, mock_server):
    asked = []

    def answer(body, headers):
        asked.append(body)
        hinted = body["messages"][0] == {"role": "system", "content": "H"}
        choice = {
            "message": {"content": str(body["seed"])[: 5 - hinted]},
            "finish_reason": "length" if hinted else "stop",
        }
        return 200, {"choices": [choice]}

    rows = rows_from(config, mock_server(answer))
    assert_scored_by_our_model(rows)
    assert all(row["cut"] == row["hinted"] == [False, False, True, True] for row in rows)
    assert sorted(text[:4] for row in rows for text in row["candidates"]) == sorted(str(b["seed"])[:4] for b in asked)
    assert {(body["max_tokens"], body["temperature"], body["top_p"]) for body in asked} == {(10, 0.8, 1)}
    assert len({body["seed"] for body in asked}) == 24
    rows_from(config, mock_server(answer))  # the same model at another address
    align_mol.run(config | {"evaluation": {"prompt_sets": {"test": ["x"]}}})
    align_mol.generate(config["output_dir"], {"long": 1}, "x")
    assert len(asked) == 24
    rows_from(config, mock_server(answer), "another")
    assert len(asked) == 48


def test_a_model_that_can_think_is_told_not_to_and_a_server_that_does_is_refused(config, mock_server, tmp_path):
    config["model"] = tiny.save(tmp_path / "thinker", tiny.model(), "{{ enable_thinking }}" + tiny.TEMPLATE)
    asked, choice = [], {"message": {"content": None, "reasoning_content": "Hmm"}, "finish_reason": "length"}
    with pytest.raises(AlignMolError, match="thinks before"):
        rows_from(config, mock_server(lambda body, _: asked.append(body) or (200, {"choices": [choice]})))
    assert asked[0]["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_server_that_does_not_sample_is_refused(config, mock_server):
    with pytest.raises(AlignMolError, match="same reply every time"):
        rows_from(config, mock_server(lambda *_: (200, {"choices": [{"message": {"content": "always"}}]})))


def test_candidates_come_from_transformers_serve(config, tmp_path):
    network = tiny.model()
    network.generation_config.do_sample = True
    config["model"] = tiny.save(tmp_path / "model", network)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = [sys.executable, "-m", "transformers.cli.transformers", "serve", config["model"], "--device", "cpu"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen([*serve, "--host", "127.0.0.1", "--port", str(port)], env=offline, process_group=0) as server:
        try:
            patience = urllib3.Retry(60, backoff_factor=0.1, backoff_max=1)
            urllib3.request("GET", f"http://127.0.0.1:{port}/health", retries=patience)
            rows = rows_from(config, f"http://127.0.0.1:{port}/v1", config["model"])
        finally:
            os.killpg(server.pid, signal.SIGKILL)  # the model runs in a child
    assert_scored_by_our_model(rows)
    assert len({text for row in rows for text in row["candidates"]}) > 18
