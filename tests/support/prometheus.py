"""Debian's Prometheus, and a real one on loopback."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlencode

import psutil
import pytest
import yaml

from tests.support.cache import built_once
from tests.support.server import Server, free_port, wait_until_healthy


def path_with_prometheus():
    """Return PATH, with prometheus and promtool on it."""
    if shutil.which("promtool") and shutil.which("prometheus"):
        return os.environ["PATH"]

    def fetch(folder):
        folder.mkdir()
        unpack = "apt-get download prometheus && dpkg -x *.deb . && rm *.deb"
        if subprocess.run(unpack, shell=True, cwd=folder).returncode:
            pytest.skip("Install Prometheus, or update apt's lists so that it can be fetched.")

    return f"{built_once('promtool', 'Debian', fetch)}/usr/bin:{os.environ['PATH']}"


@contextmanager
def scraping(server, rules, path):
    """Scrape that server and evaluate the rules. Yields a function that answers a query."""
    address = f"127.0.0.1:{free_port()}"
    job = {"job_name": "vllm", "static_configs": [{"targets": [server.url.split("//")[1]]}]}
    every = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": every, "rule_files": [str(rules)], "scrape_configs": [job]}
    with TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        Path(folder, "prometheus.yml").write_text(yaml.dump(config))
        command = [shutil.which("prometheus", path=path), f"--web.listen-address={address}"]
        command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        process = psutil.Popen(command, cwd=folder, stdout=log, stderr=log)
        prometheus = Server(f"http://{address}", process.pid, Path(log.name))

        def answer(query):
            reply = prometheus.get(f"/api/v1/query?{urlencode({'query': query})}")
            return json.loads(reply)["data"]["result"]

        try:
            wait_until_healthy(prometheus, process, "/-/ready")
            yield answer
        finally:
            process.kill()
            process.wait()
