"""A package index on loopback, with tiny wheels under the real packages' names, for the real uv to work on."""

import contextlib
import hashlib
import io
import json
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

#: name, version, upload date, requirements
RELEASES = [
    ("fake-engine", "1.0", "2020-01-01", []),
    *((name, "1.0", "2020-01-01", []) for name in ("sentencepiece", "protobuf", "jinja2")),
    ("numpy", "1.26.0", "2023-01-01", []),
    ("numpy", "2.0.0", "2024-02-01", []),
    ("nvidia-cuda-runtime", "12.1.0", "2023-01-01", []),
    ("nvidia-cuda-runtime", "12.1.5", "2024-02-01", []),
    ("torch", "2.1.0", "2023-10-01", ["nvidia-cuda-runtime"]),
    ("torch", "2.5.0", "2024-01-01", ["nvidia-cuda-runtime"]),
    ("hub", "1.0", "2023-01-01", []),
    ("hub", "1.5", "2024-03-15", []),
    ("hub", "2.0", "2024-09-01", []),
    ("transformers", "4.40.0", "2023-06-01", ["hub", "numpy", "fake-engine", "torch; extra == 'torch'"]),
    ("transformers", "5.0.0", "2024-03-01", ["hub", "numpy", "fake-engine", "torch; extra == 'torch'"]),
    ("transformers", "5.0.1", "2024-03-20", ["hub", "numpy", "fake-engine", "torch; extra == 'torch'"]),
    ("transformers", "5.0.2", "2024-03-21", []),
    ("transformers", "5.1.0", "2024-04-01", ["hub", "numpy", "fake-engine", "torch>=2.5; extra == 'torch'"]),
    ("transformers", "5.2.0rc1", "2024-05-01", []),
    ("peft", "0.4.0", "2023-05-01", ["accelerate"]),
    ("peft", "0.5.0", "2023-09-01", ["accelerate"]),
    ("peft", "0.6.0", "2024-02-01", ["accelerate"]),
    ("peft", "0.7.0", "2024-06-01", ["accelerate", "hub>=2"]),
    ("accelerate", "1.0", "2023-01-01", []),
    ("vllm", "1.0.0", "2024-03-02", ["torch==2.5.0", "transformers==5.0.0", "flashinfer-python"]),
    ("vllm", "1.1.0", "2024-04-02", ["torch==2.5.0", "transformers==5.1.0"]),
    ("vllm", "1.2.0", "2024-05-02", ["torch==2.5.0", "transformers==5.1.0"]),
    ("flashinfer-python", "1.0", "2023-01-01", []),
    ("sglang", "0.4.6", "2024-03-02", ["torch==2.5.0", "transformers==5.0.1"]),
    ("bitsandbytes", "1.0", "2023-01-01", []),
    ("sglang", "1.0.0", "2024-03-02", ["torch==2.5.0", "transformers==5.0.1"]),
    # For searches. lib 1.3 can't be installed, and 1.6 needs the next helper.
    *(
        ("lib", f"1.{n}", f"2024-06-{n + 1:02}", ["absent" if n == 3 else "helper<2" if n < 6 else "helper>=2", "base"])
        for n in range(10)
    ),
    ("lib", "1.7.1", "2024-06-08", []),
    ("lib", "1.8rc1", "2024-06-08", []),
    ("helper", "1.0", "2023-01-01", []),
    ("helper", "2.0", "2024-06-01", []),
    ("base", "1.0", "2023-01-01", []),
    ("base", "2.0", "2024-06-10", []),
    *(("other", f"1.{n}", "2024-05-01", []) for n in range(3)),
    ("linux-only", "1.0", "2023-01-01", []),
    ("compiled", "1.0", "2023-01-01", []),
    ("idle", "1.0", "2023-01-01", []),
    ("idle", "2.0", "2024-06-01", ["lib>=1.5"]),
]
#: On the index for CUDA 12.9, which like PyTorch's own gives no upload times.
CU129 = [
    ("torch", "2.5.0+cu129", None, ["nvidia-cuda-runtime==12.9.0"]),
    ("nvidia-cuda-runtime", "12.9.0", None, []),
    ("only-here", "1.0", None, []),
]
CU130 = [("torch", "2.5.0+cu130", None, ["nvidia-cuda-runtime==13.0.0"]), ("nvidia-cuda-runtime", "13.0.0", None, [])]
CU118 = [("torch", "2.5.0+cu118", None, ["nvidia-cuda-runtime==11.8.0"]), ("nvidia-cuda-runtime", "11.8.0", None, [])]
#: On no index's page.
LONE = ("vllm", "1.1.0+cu130", None, ["torch==2.5.0", "transformers==5.1.0"])
#: The others' wheels are pure. `compiled` also lists a source archive.
TAGS = {"linux-only": "py3-none-manylinux_2_17_x86_64", "compiled": "cp311-cp311-manylinux_2_17_x86_64"}
YANKED = {("transformers", "5.0.2"), ("lib", "1.7.1")}


def wheel(name, version, requirements):
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: torch"]
    files = {
        f"{info}/METADATA": "\n".join(metadata + [f"Requires-Dist: {line}" for line in requirements]) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    if name == "fake-engine":
        files["fake_engine.py"] = Path(__file__).with_name("fake_engine.py").read_text()
        files["fake_engine.pth"] = "import fake_engine\n"
    if name in ("lib", "helper", "base", "other", "idle"):
        files[f"{name}.py"] = ""
    if name in ("torch", "transformers", "vllm", "sglang"):
        cuda = {"2.5.0+cu129": "12.9", "2.5.0+cu130": "13.0"}.get(version, "12.1")
        files[f"{name}.py"] = f"""
__version__ = {version!r}
class version: cuda = {cuda!r}
class cuda: device_count = lambda: 1
"""
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return content.getvalue()


def pages(root, releases):
    served, projects = {}, {}
    for name, version, date, requirements in releases:
        filename = f"{name.replace('-', '_')}-{version}-{TAGS.get(name, 'py3-none-any')}.whl"
        content = served[f"/files/{filename}"] = wheel(name, version, requirements)
        projects.setdefault(name, []).append(
            {
                "filename": filename,
                "url": f"/files/{filename}",
                "hashes": {"sha256": hashlib.sha256(content).hexdigest()},
                **({"upload-time": f"{date}T00:00:00Z"} if date else {}),
                "size": len(content),
                "yanked": (name, version) in YANKED,
            }
        )
        if name == "compiled":
            archive = f"{name}-{version}.tar.gz"
            projects[name].append(projects[name][-1] | {"filename": archive, "url": f"/files/{archive}"})
    for name, files in projects.items():
        served[f"/{root}/{name}/"] = json.dumps({"meta": {"api-version": "1.1"}, "name": name, "files": files}).encode()
    return served


def publish(server, monkeypatch, *releases):
    """Adds releases, given like those in RELEASES, to the default index until the test ends."""
    for path, content in pages("simple", releases).items():
        if path.startswith("/simple/") and path in server.pages:
            page = json.loads(server.pages[path])
            page["files"] += json.loads(content)["files"]
            monkeypatch.setitem(server.pages, path, json.dumps(page).encode())
        else:
            monkeypatch.setitem(server.pages, path, content)


@contextlib.contextmanager
def serving():
    """It has a `url`, `pages`, the paths `asked` for, `errors` to send first, and `failing` or `slow` paths."""
    served = (
        pages("simple", RELEASES)
        | pages("cu129", CU129)
        | pages("cu130", CU130)
        | pages("cu118", CU118)
        | pages("hidden", [LONE])
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            time.sleep(self.server.slow.get(self.path, 0))
            content = served.get(unquote(self.path), b"")
            usual = self.server.failing.get(self.path, 200 if content else 404)
            self.send_response(self.server.errors.pop() if self.server.errors else usual)
            self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Cache-Control", self.server.caching)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        server.asked, server.errors, server.failing, server.slow, server.pages = [], [], {}, {}, served
        server.caching = "max-age=3600"
        server.url = f"http://127.0.0.1:{server.server_port}/simple"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
