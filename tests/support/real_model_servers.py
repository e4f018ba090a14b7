"""A real model server and a real language model, installed outside the checkout on first use."""

import json
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import httpx
import joblib

from tests.support import programs
from tests.support.processes import Process, eventually, free_port

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
programs.PACKAGES.setdefault("llama-server", "llama.cpp * cpu*")


def environment(name, *packages):
    """The bin folder of a virtual environment, whose packages would clash with ours."""
    folder = programs.TOOLS / name
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)
        (folder / "installed").touch()
    return folder / "bin"


def wait_for(process, url):
    eventually(lambda: process.popen.poll() is not None or httpx.get(url).is_success, 180, 0.5)
    assert process.popen.poll() is None, process.output


@contextmanager
def mlserver(folder, models):
    """Serves scikit-learn models by name, on loopback."""
    sklearn = f"scikit-learn=={version('scikit-learn')}"
    tools = environment("mlserver", "mlserver", "mlserver-sklearn", sklearn)
    for name, model in models.items():
        (folder / name).mkdir(parents=True)
        joblib.dump(model, folder / name / "model.joblib")
        settings = {"name": name, "implementation": "mlserver_sklearn.SKLearnModel"}
        (folder / name / "model-settings.json").write_text(json.dumps(settings))
    ports = {f"{kind}_port": free_port() for kind in ("http", "grpc", "metrics")}
    settings = ports | {"host": "127.0.0.1", "parallel_workers": 0, "debug": False}
    (folder / "settings.json").write_text(json.dumps(settings))
    url = f"http://127.0.0.1:{ports['http_port']}"
    with Process(tools / "mlserver", "start", folder, cwd=folder) as process:
        for name in models:
            wait_for(process, f"{url}/v2/models/{name}/ready")
        yield url


@contextmanager
def llama_server():
    """llama.cpp's OpenAI-compatible server, on loopback."""
    model = programs.TOOLS / "language-model.gguf"
    if not model.exists():
        python = environment("gguf", "gguf", "huggingface-hub") / "python"
        partial = model.with_suffix(".partial")
        script = Path(__file__).with_name("to_gguf.py")
        subprocess.run([python, script, LANGUAGE_MODEL, partial], check=True)
        partial.rename(model)
    port = free_port()
    options = ("--host", "127.0.0.1", "--port", port, "--threads", 1, "--ctx-size", 4096)
    with Process(programs.program("llama-server"), "--model", model, *options) as process:
        wait_for(process, f"http://127.0.0.1:{port}/health")
        yield f"http://127.0.0.1:{port}"
