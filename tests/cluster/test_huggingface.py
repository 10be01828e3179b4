"""Fetching from Hugging Face, against a hub on loopback and with huggingface_hub as the oracle."""

import hashlib
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from filelock import FileLock
from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, scan_cache_dir
from huggingface_hub import try_to_load_from_cache as cached

from tests.cluster.test_text import ALL, END, ids_in, ids_of, save_tokenizer, tokenize, write
from tools.processes import BUILD, free_port, until

NAME = "club/boat"
TOKEN = "hf_madeUpForThisTest"


class LocalHub:
    """Serves what is published to it. Large files redirect to a store under another name."""

    def __init__(self):
        self.refs = {}
        self.commits = {}
        self.renamed = {}
        # The token that gates every repository.
        self.token = None
        # By file name: changes a reply, given and returned as (code, headers, body).
        self.faults = {}
        # (method, file name, headers, whether it went to the store)
        self.requests = []
        self.servers = [self.serve(store) for store in (False, True)]
        self.url = f"http://127.0.0.1:{self.servers[0].server_port}"
        self.store_url = f"http://localhost:{self.servers[1].server_port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def publish(self, repository, folder, revision="main"):
        """Gives the commit."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.refs.setdefault(repository, {}).update({revision: commit, commit: commit})
        return commit

    def variables(self, home):
        """For a client whose cache is in `home`/hub."""
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "no_proxy": "127.0.0.1,localhost"}

    def downloads(self):
        return [name for method, name, _, store in self.requests if method == "GET" and not store]

    def resolve(self, path, headers):
        repository, _, rest = path[1:].partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        if repository in self.renamed:
            return 307, {"Location": f"/{self.renamed[repository]}/resolve/{rest}"}, b""
        if repository not in self.refs:
            return 401, {"X-Error-Code": "RepoNotFound"}, b"no"
        if self.token and headers["Authorization"] != f"Bearer {self.token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b"no"
        if not (commit := self.refs[repository].get(revision)):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b"no"
        facts = {"X-Repo-Commit": commit}
        if (body := self.commits[commit].get(name)) is None:
            return 404, facts | {"X-Error-Code": "EntryNotFound"}, b"no"
        if name != "tokenizer.json" and not name.endswith(".safetensors"):
            return 200, facts | {"ETag": f'W/"{hashlib.sha1(body).hexdigest()}"'}, body
        facts["X-Linked-Etag"] = f'"{hashlib.sha256(body).hexdigest()}"'
        facts["X-Linked-Size"] = len(body)
        return 302, facts | {"Location": f"{self.store_url}/{commit}/{name}"}, b""

    def answer(self, method, path, headers, store):
        name = path.rpartition("/")[2]
        self.requests.append((method, name, headers, store))
        if store:
            start = int(headers.get("Range", "bytes=0-")[6:-1])
            reply = 206 if start else 200, {}, self.commits[path.split("/")[1]][name][start:]
        else:
            reply = self.resolve(path, headers)
        return self.faults[name](*reply) if name in self.faults else reply

    def serve(self, store):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                code, headers, body = hub.answer(self.command, self.path, self.headers, store)
                self.send_response(code)
                for key, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(key, str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            def do_HEAD(self):
                self.do_GET()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server


class Client:
    """Runs `worker tokenize` with a home of its own, and none of this shell's hub settings."""

    def __init__(self, hub, folder):
        self.file = write(folder / "a.txt", "the boat won")
        self.home = folder / "home"
        self.cache = self.home / "hub"
        self.blobs = self.cache / "models--club--boat/blobs"
        hidden = ("HF_", "HUGGING", "TRANSFORMERS_", "XDG_")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(hidden)}
        self.env |= hub.variables(self.home) | {"HOME": str(folder)}

    def run(self, *flags, name=NAME, code=0, **variables):
        """Gives what it wrote on stderr."""
        env = self.env | variables
        return tokenize(self.file, name, *ALL, *flags, code=code, env=env).stderr


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture
def hub(model):
    with LocalHub() as running:
        running.publish(NAME, model)
        yield running


@pytest.fixture
def client(hub, tmp_path):
    return Client(hub, tmp_path)


def test_huggingface_hub_reads_our_cache(hub, client, model):
    assert ids_of(client.file, NAME, env=client.env) == ids_of(client.file, model)
    for path in model.iterdir():
        with open(cached(NAME, path.name, client.cache), "rb") as copy:
            assert copy.read() == path.read_bytes()
    assert cached(NAME, "special_tokens_map.json", client.cache) is _CACHED_NO_EXIST
    scanned = scan_cache_dir(client.cache)
    assert [set(repo.refs) for repo in scanned.repos] == [{"main"}]
    assert not scanned.warnings
    hub.requests.clear()
    client.run()
    assert [request[:2] for request in hub.requests] == [("HEAD", "config.json")]


def test_we_read_the_cache_of_huggingface_hub(hub, client, model):
    for path in model.iterdir():
        hf_hub_download(NAME, path.name, cache_dir=client.cache, endpoint=hub.url, token=False)
    hub.requests.clear()
    client.run(HF_HUB_OFFLINE="1")
    assert not hub.requests
    client.run()
    assert not hub.downloads()


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"HF_HUB_CACHE": "~/a"}, "a"),
        ({"HF_HUB_CACHE": "${HOME}/b"}, "b"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": "$HOME/c"}, "c/huggingface/hub"),
        ({"HF_HOME": ""}, ".cache/huggingface/hub"),
    ],
)
def test_variables_place_the_cache(client, tmp_path, variables, place):
    client.run(**variables)
    assert cached(NAME, "tokenizer.json", tmp_path / place)


def test_revisions_are_branches_tags_or_commits(hub, client, tmp_path):
    first = hub.refs[NAME]["main"]
    old = ids_of(client.file, NAME, env=client.env)
    other = save_tokenizer(tmp_path / "other", "llama2")
    hub.publish(NAME, other, "refs/pr/1")
    new = ids_of(client.file, NAME, "--revision=refs/pr/1", env=client.env)
    assert old != new == ids_of(client.file, other)
    hub.publish(NAME, other)
    hub.requests.clear()
    assert ids_of(client.file, NAME, f"--revision={first}", env=client.env) == old
    assert not hub.requests
    assert ids_of(client.file, NAME, env=client.env) == new
    assert not hub.downloads()
    client.run("--revision=refs/pr/1", HF_HUB_OFFLINE="1")


def test_all_files_come_from_one_commit(hub, client, model, tmp_path):
    other = save_tokenizer(tmp_path / "other", "llama2")
    hub.faults["config.json"] = lambda *reply: hub.publish(NAME, other) and reply
    assert ids_of(client.file, NAME, env=client.env) == ids_of(client.file, model)


def test_the_cache_serves_when_the_hub_cannot(hub, client):
    nowhere = f"http://127.0.0.1:{free_port()}"
    assert "cannot reach the hub" in client.run(HF_ENDPOINT=nowhere, code=1)
    assert "TRANSFORMERS_OFFLINE is set" in client.run(TRANSFORMERS_OFFLINE="yes", code=1)
    client.run(HF_HUB_OFFLINE="0")
    assert "using the cached commit" in client.run(HF_ENDPOINT=nowhere)
    hub.faults["config.json"] = lambda *_: (503, {}, b"")
    hub.requests.clear()
    assert "HTTP 503" in client.run()
    assert len(hub.requests) == 1


def test_what_is_missing_is_named(hub, client):
    assert "does not exist, or is private" in client.run(name="club/raft", code=1)
    assert 'no revision "v2"' in client.run("--revision=v2", code=1)
    assert "not a repository's name" in client.run(name="https://example.org/a/b", code=2)
    assert "not a branch" in client.run("--revision=../main", code=2)
    hub.renamed["club/old"] = NAME
    client.run(name="club/old")
    del hub.commits[hub.refs[NAME]["main"]]["tokenizer.json"]
    assert "has no tokenizer.json" in client.run(code=1)


@pytest.mark.parametrize("source", ["variable", "file", "path"])
def test_a_token_goes_to_the_hub_alone(hub, client, tmp_path, source):
    hub.token = TOKEN
    assert "gated. Accept its terms on its page, and set HF_TOKEN" in client.run(code=1)
    refusal = client.run(HF_TOKEN="hf_wrong", code=1)
    assert "hf_wrong" not in refusal and "browser login expires" in refusal
    client.home.mkdir(exist_ok=True)
    path = write(client.home / ("token" if source == "file" else "elsewhere"), TOKEN + "\r\n")
    variables = {"variable": {"HF_TOKEN": TOKEN}, "path": {"HF_TOKEN_PATH": str(path)}}
    client.run(**variables.get(source, {}))
    assert {headers["Authorization"] for _, _, headers, store in hub.requests if store} == {None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda body: body.replace(END.encode(), END.upper().encode()), "fails its checksum"),
        (lambda body: body[:-1], "bytes instead of"),
        (lambda body: body * 2, "longer than announced"),
    ],
)
def test_a_damaged_download_is_not_kept(hub, client, change, message):
    hub.faults["tokenizer.json"] = lambda code, headers, body: (code, headers, change(body))
    assert message in client.run(code=1)
    assert cached(NAME, "tokenizer.json", client.cache) is None
    hub.faults.clear()
    client.run()


def in_turn(*faults):
    """A fault that is each of these once, and then none. None leaves a reply as it is."""
    left = list(faults)

    def fault(*reply):
        change = left.pop(0) if left else None
        return change(*reply) if change else reply

    return fault


def cut(code, headers, body):
    return code, headers | {"Content-Length": len(body)}, body[:1000]


def test_a_broken_download_goes_on_where_it_stopped(hub, client):
    # Each GET is redirected to the store.
    hub.faults["tokenizer.json"] = in_turn(None, None, cut, None, cut, lambda *_: (403, {}, b""))
    assert "tokenizer.json" in client.run(code=1)
    client.run()
    ranges = [headers["Range"] for _, _, headers, store in hub.requests if store]
    assert ranges == [None, "bytes=1000-", "bytes=2000-"]
    assert not list(client.blobs.glob("*.incomplete"))


@pytest.mark.parametrize(
    ("faults", "seconds"),
    [
        ([lambda *_: (429, {"Retry-After": 2}, b"")], 2),
        ([lambda *_: (429, {"RateLimit": '"resolvers";r=0;t=2'}, b"")], 2),
        ([None, lambda *_: (503, {}, b"busy")], 1),
    ],
)
def test_a_busy_hub_is_waited_for(hub, client, faults, seconds):
    hub.faults["config.json"] = in_turn(*faults)
    start = time.monotonic()
    assert f"asking the hub again in {seconds}s" in client.run()
    assert time.monotonic() - start >= seconds


def test_a_wait_of_hours_is_not_sat_out(hub, client):
    hub.faults["config.json"] = lambda *_: (429, {"Retry-After": 7200}, b"")
    assert "HTTP 429. Try again later" in client.run(code=1)


def test_a_mirror_may_have_its_store_on_its_own_origin(hub, client, model):
    hub.store_url = f"{hub.url}/store"
    answer = hub.answer
    hub.answer = lambda method, path, headers, _: answer(
        method, path.removeprefix("/store"), headers, path.startswith("/store")
    )
    assert ids_of(client.file, NAME, env=client.env) == ids_of(client.file, model)


def test_a_mirror_may_redirect_to_the_hub(hub, client, model):
    with LocalHub() as mirror:
        mirror.resolve = lambda path, _: (308, {"Location": hub.url + path}, b"")
        env = client.env | {"HF_ENDPOINT": mirror.url, "HF_TOKEN": TOKEN}
        assert ids_of(client.file, NAME, env=env) == ids_of(client.file, model)
    assert {headers["Authorization"] for _, _, headers, _ in hub.requests} == {None}


def test_a_file_system_may_lack_locks(hub, client, model, tmp_path):
    def ids_with(name, **variables):
        env = client.env | {"LD_PRELOAD": f"{BUILD}/tests/libno_locks.so"} | variables
        env["ASAN_OPTIONS"] = env.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
        (tmp_path / name).mkdir()
        file = write(tmp_path / name / "a.txt", "the boat won")
        warnings = tokenize(file, NAME, *ALL, env=env).stderr
        assert ("without a lock" in warnings) == ("NO_LOCKS_AT_ALL" in variables)
        return ids_in(file.parent / "out/1/train_0.bin")

    wanted = ids_of(client.file, model)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ids_with, "abc")) == [wanted] * 3
        assert sorted(hub.downloads()) == sorted(os.listdir(model))
        none = {"NO_LOCKS_AT_ALL": "1", "HF_HUB_CACHE": str(tmp_path / "other")}
        assert list(pool.map(lambda name: ids_with(name, **none), "def")) == [wanted] * 3


@pytest.mark.parametrize("header", ["ETag", "X-Repo-Commit"])
def test_names_from_the_server_stay_in_the_cache(hub, client, tmp_path, header):
    odd = {header: "../../../../outside"}
    hub.faults["config.json"] = lambda code, headers, body: (code, headers | odd, body)
    assert "not a hub's" in client.run(code=1)
    assert not list(tmp_path.rglob("outside*"))


def test_of_several_processes_one_downloads(hub, client, model):
    etag = hashlib.sha1((model / "config.json").read_bytes()).hexdigest()
    files = [client.file.parent / str(i) / "a.jsonl" for i in range(3)]
    with ThreadPoolExecutor(len(files)) as pool:
        with FileLock(client.cache / f".locks/models--club--boat/{etag}.lock"):
            for file in files:
                file.parent.mkdir()
                write(file, json.dumps({"text": "the boat"}))
            runs = [pool.submit(ids_of, file, NAME, env=client.env) for file in files]
            until(lambda: len(hub.requests) == len(files), "each to ask")
            time.sleep(0.2)
            assert not hub.downloads()
        assert len({tuple(run.result()) for run in runs}) == 1
    assert sorted(hub.downloads()) == sorted(os.listdir(model))
