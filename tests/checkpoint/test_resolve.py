import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from htserve.checkpoint import resolve
from htserve.checkpoint.naming import part_names
from htserve.errors import UserError

COMMIT = "a" * 40
FILES = [
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M-BF16.gguf",
    "M-F16.gguf",
    "mmproj-M-F16.gguf",
    "MTP/mtp-M-Q8_0.gguf",
    "Q6_K/M-Q6_K-00001-of-00002.gguf",
    "Q6_K/M-Q6_K-00002-of-00002.gguf",
    "model.safetensors",
]


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [("", 0), (":q4_k_xl", 1), (":F16", 3), (":Q6_K", 6), (":M-BF16.gguf", 2), ("/M-BF16.gguf", 2), ("/Q6_K", 6)],
)
def test_a_folder_gives_the_quantization_asked_for(tmp_path, suffix, expected):
    assert resolve(f"{fill(tmp_path, FILES)}{suffix}") == tmp_path / FILES[expected]


def test_what_names_no_one_model_is_refused_with_the_choices(tmp_path):
    with pytest.raises(UserError, match="no GGUF model"):
        resolve(str(tmp_path))
    fill(tmp_path, [*FILES, "N-Q4_K_M.gguf"])
    with pytest.raises(UserError, match=r"several models.*M-Q4_K_M, N-Q4_K_M\.$"):
        resolve(str(tmp_path))
    with pytest.raises(UserError, match=r"has no Q8_0.*M-BF16, M-F16"):
        resolve(f"{tmp_path}:Q8_0")
    for name in ["", "absent", "models/absent.gguf", "./a/b", f"{tmp_path}/absent"]:
        with pytest.raises(UserError, match="There is no file"):
            resolve(name)


def test_a_listed_name_or_a_files_name_picks_that_model(tmp_path):
    fill(tmp_path, [*FILES, "Tuned-M-Q4_K_M.gguf", "old/M-Q4_K_M.gguf"])
    assert resolve(f"{tmp_path}:M-Q4_K_M") == tmp_path / FILES[0]
    assert resolve(f"{tmp_path}:old/M-Q4_K_M") == tmp_path / "old/M-Q4_K_M.gguf"
    assert resolve(f"{tmp_path}:M-Q6_K-00002-of-00002.gguf") == tmp_path / FILES[6]


@pytest.mark.parametrize(
    ("suffix", "names"),
    [
        *(
            (suffix, ["m-q4_k_m.gguf", *part_names("m-q4_k_m-00001-of-00002.gguf")])
            for suffix in ("", ":m-q4_k_m.gguf")
        ),
        *((suffix, ["M-Q4_K_M-imat.gguf", "M-Q8_0-imat.gguf"]) for suffix in ("", ":Q4_K_M")),
        (":IQ3_S", ["M-IQ3_S-mtp.gguf", "M-IQ3_XS-mtp.gguf"]),
        (":IQ3_S", ["M-IQ3_S.gguf", "M-IQ3_S-mtp.gguf"]),
        (":Q2_K", ["M-Q2_K-imat.gguf", "M-Q2_K_L-imat.gguf"]),
        ("", ["M-Q5_K_M.gguf", "M-imatrix.gguf", "M.imatrix.gguf", "M-BF16-imatrix.gguf", "dspark-M-Q8_0.gguf"]),
        ("", ["M-IQ4_XS-imatrix.gguf", "imatrix.gguf"]),
        *((suffix, ["M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf"]) for suffix in ("", ":Q4_K_M")),
        (":UD-Q4_K_M", ["M-UD-Q4_K_M.gguf", "M-Q4_K_M.gguf"]),
        ("", ["Q4_K_M/M-Q4_K_M-00001-of-00001.gguf", "M-UD-Q4_K_M.gguf"]),
        ("", ["M.Q4_K_M.gguf", "M.i1-Q4_K_M.gguf"]),
    ],
)
def test_layouts_of_real_repositories_give_their_first_file(tmp_path, suffix, names):
    assert resolve(f"{fill(tmp_path, names)}{suffix}") == tmp_path / names[0]


def test_a_shorter_name_does_not_win_over_another_model(tmp_path):
    with pytest.raises(UserError, match="several models"):
        resolve(str(fill(tmp_path, ["M-4B-Q4_K_M.gguf", "M-4B-Instruct-Q4_K_M.gguf"])))


def test_hidden_files_are_not_models(tmp_path):
    fill(tmp_path, ["M.gguf", "._M.gguf", ".trash/M.gguf", "F16/._M-F16.gguf"])
    assert resolve(str(tmp_path)) == tmp_path / "M.gguf"


def test_a_colon_may_be_part_of_a_file_name(tmp_path):
    assert resolve(str(fill(tmp_path, ["qwen:27b"]) / "qwen:27b")).name == "qwen:27b"


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's protocol as its client uses. It has one repository, whose files hold their own names."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.requests.append(self.path)
        name = self.path.removeprefix(f"/owner/repo/resolve/{COMMIT}/")
        listing = {"id": "owner/repo", "sha": COMMIT, "siblings": [{"rfilename": file} for file in FILES]}
        body = (
            json.dumps(listing) if self.path == "/api/models/owner/repo" else name if name in FILES else ""
        ).encode()
        self.send_response(200 if body else 404)
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        for key, value in (headers if body else {"X-Error-Code": "RepoNotFound", "Content-Length": 0}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def test_hub_models_are_downloaded_whole_and_then_need_no_network(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    code = (
        "import sys; from htserve.checkpoint import resolve; from htserve.errors import UserError\n"
        "for name in sys.argv[1:]:\n"
        "    try: print(resolve(name))\n"
        "    except UserError as error: print(error)"
    )
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "*"}

    def run(*names):
        return subprocess.check_output([sys.executable, "-c", code, *names], env=environment, text=True).splitlines()

    try:
        default, split, absent, unknown = run("owner/repo", "owner/repo:Q6_K", "owner/repo:Q2_K", "owner/other")
    finally:
        server.shutdown()
        server.server_close()
    snapshot = Path(default).parent
    held = {path.read_text() for path in snapshot.rglob("*.gguf")}
    assert (Path(default).read_text(), Path(split).read_text()) == (FILES[0], FILES[6])
    assert held == {FILES[0], FILES[5], FILES[6], FILES[7]}
    assert "has no Q2_K" in absent
    assert "no such model on the hub" in unknown

    assert run("owner/repo", "owner/repo:q6_k") == [default, split]
    (snapshot / FILES[7]).unlink()
    assert run("owner/repo:Q6_K")[0].startswith("Cannot download owner/repo")
