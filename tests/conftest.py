import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import tiny
from hypothesis import settings

import align_mol
from align_mol import cli

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def own_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), tiny.model())


@pytest.fixture
def config(base, tmp_path):
    """Two objectives that compete for the letters of a reply."""
    return {
        "model": base,
        "output_dir": tmp_path / "run",
        "dtype": "float32",
        "objectives": {"a": {"function": tiny.counting("a")}, "b": {"function": tiny.counting("b")}},
        "prompts": tiny.pool(),
        "tradeoffs": 3,
        "sampling": {"max_new_tokens": 10},
        "training": {"learning_rate": 0.01, "rank": 4, "top_layers": 1.0, "max_kl": None},
    }


@pytest.fixture
def public_data():
    folder = Path(os.environ.get("ALIGN_MOL_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set ALIGN_MOL_DATA to the folder of public data sets")
    return folder


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `align-mol`, and return its standard output, or its messages if it is meant to fail."""

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["align-mol", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        printed = capsys.readouterr()
        assert stopped.value.code == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def evaluated(config, tmp_path):
    """The config of a finished run with two prompt sets, whose functions are in a file."""
    (tmp_path / "rewards.py").write_text(
        "import tiny\nlower, letters = tiny.in_range('a', 'z'), tiny.in_range('A', 'z')\n"
    )
    config |= {
        "prompts": tiny.pool(300, candidates=0),
        "objectives": {
            "lower": {"function": f"{tmp_path}/rewards.py:lower"},
            "few": {"function": f"{tmp_path}/rewards.py:letters", "minimize": True, "veto": 6.5},
        },
        "evaluation": {"prompt_sets": {name: tiny.pool(30, candidates=0, topic=name) for name in "xy"}, "samples": 2},
    }
    align_mol.run(config)
    return config


@pytest.fixture
def mock_server():
    """Starts a server on loopback that answers each request with answer(body, headers) -> (status, body)."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                status, body = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers)
                self.send_response(status if self.path == "/v1/chat/completions" else 404)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_):
                pass

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}/v1"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
