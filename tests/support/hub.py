"""A fake Hugging Face Hub on loopback. It implements the part of the HTTP API that a push uses, for one repository."""

import base64
import json
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

TOKEN = "hf_fake"
LFS_SUFFIXES = (".mp4", ".parquet")


class FakeHub(ThreadingHTTPServer):
    """Serves requests on a background thread from construction until `shutdown`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # None until the repository is created.
        self.is_private = None
        # Each commit maps paths to bytes. Each tag maps to an index in this list.
        self.commits = [{".gitattributes": b""}]
        self.tags = {}
        # The uploaded LFS objects, by object ID.
        self.blobs = {}
        # The request line, headers and body of every request.
        self.raw_requests = []
        # Failure injection: whether to reject commits and tag deletions, and how many tag creations to reject.
        self.rejects_commits = False
        self.rejects_tag_deletion = False
        self.rejected_tag_creation_count = 0
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def build_environment(self, home_directory):
        """Return the environment variables that direct the Hub client to this server."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(home_directory),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def route_request(self, method, path, body):
        """Handle one authorized request. Returns the HTTP status and the JSON content of the response."""
        if path.startswith("/blobs/"):
            self.blobs[path.removeprefix("/blobs/")] = body
            return HTTPStatus.OK, {}
        if path.endswith("/info/lfs/objects/batch"):
            objects = [self._add_upload_action(blob) for blob in json.loads(body)["objects"]]
            return HTTPStatus.OK, {"transfer": "basic", "objects": objects}
        if path == "/api/validate-yaml":
            return HTTPStatus.OK, {}
        if path == "/api/repos/create":
            return self._create_repository(json.loads(body))
        _, _, _, owner, name, *route = path.split("/")
        head_index = len(self.commits) - 1
        match method, route:
            case "GET", [] | ["revision", _]:
                commit_id = _format_commit_id(self.tags.get(route[-1], head_index) if route else head_index)
                return HTTPStatus.OK, {"id": f"{owner}/{name}", "private": self.is_private, "sha": commit_id}
            case "GET", ["tree", _]:
                files = self.commits[-1].items()
                return HTTPStatus.OK, [
                    {"type": "file", "path": file_path, "size": len(content), "oid": "0"}
                    for file_path, content in files
                ]
            case "GET", ["refs"]:
                tags = [{"name": tag, "ref": f"refs/tags/{tag}", "targetCommit": "0"} for tag in self.tags]
                return HTTPStatus.OK, {"branches": [], "converts": [], "tags": tags}
            case "POST", ["preupload", _]:
                files = json.loads(body)["files"]
                return HTTPStatus.OK, {"files": [_select_upload_mode(file["path"]) for file in files]}
            case "POST", ["commit", _] if not self.rejects_commits:
                commit_id = self._create_commit(map(json.loads, body.splitlines()))
                commit_url = f"{self.url}/datasets/{owner}/{name}/commit/{commit_id}"
                return HTTPStatus.OK, {"commitUrl": commit_url, "commitOid": commit_id}
            case "POST", ["tag", commit_id]:
                return self._create_tag(json.loads(body)["tag"], commit_id)
            case "DELETE", ["tag", tag] if not self.rejects_tag_deletion:
                del self.tags[tag]
                return HTTPStatus.OK, {}
            case "PUT", ["settings"]:
                settings = json.loads(body)
                self.is_private = settings.get("private", settings.get("visibility") != "public")
                return HTTPStatus.OK, {}
        return HTTPStatus.BAD_REQUEST, {"error": f"{method} {path} is rejected"}

    def _create_repository(self, request):
        content = {"url": f"{self.url}/datasets/{request['organization']}/{request['name']}"}
        if self.is_private is not None:
            return HTTPStatus.CONFLICT, content
        self.is_private = bool(request.get("private") or request.get("visibility") == "private")
        return HTTPStatus.OK, content

    def _add_upload_action(self, blob):
        """Return the LFS batch entry `blob`, with an upload URL unless the object is already stored."""
        if blob["oid"] in self.blobs:
            return blob
        return blob | {"actions": {"upload": {"href": f"{self.url}/blobs/{blob['oid']}"}}}

    def _create_commit(self, operations):
        """Apply `operations` to the latest commit, and return the new commit's ID."""
        files = dict(self.commits[-1])
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation["key"] == "lfsFile":
                files[value["path"]] = self.blobs[value["oid"]]
            elif operation["key"] == "deletedFile":
                del files[value["path"]]
        self.commits.append(files)
        return _format_commit_id(len(self.commits) - 1)

    def _create_tag(self, tag, commit_id):
        if tag in self.tags:
            return HTTPStatus.CONFLICT, {"error": f"the tag {tag} exists"}
        if self.rejected_tag_creation_count:
            self.rejected_tag_creation_count -= 1
            return HTTPStatus.BAD_REQUEST, {"error": "tag creation is rejected"}
        self.tags[tag] = int(commit_id)
        return HTTPStatus.OK, {}


def _format_commit_id(commit_index):
    return f"{commit_index:040d}"


def _select_upload_mode(path):
    return {"path": path, "uploadMode": "lfs" if path.endswith(LFS_SUFFIXES) else "regular", "shouldIgnore": False}


class _RequestHandler(BaseHTTPRequestHandler):
    def send_json_response(self):
        """Record the request, check its token, and send the server's response."""
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.raw_requests.append(f"{self.requestline}\n{self.headers}".encode() + body)
        path = urlsplit(self.path).path
        if self.headers.get("Authorization") == f"Bearer {TOKEN}" or path.startswith("/blobs/"):
            status, content = self.server.route_request(self.command, path, body)
        else:
            status, content = HTTPStatus.UNAUTHORIZED, {"error": "Invalid credentials"}
        encoded_content = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(encoded_content)))
        self.end_headers()
        self.wfile.write(encoded_content)

    do_GET = do_POST = do_PUT = do_DELETE = send_json_response

    def log_message(self, *arguments):
        """Suppress the request log."""
