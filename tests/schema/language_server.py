"""A client of yaml-language-server, which asks what an editor would."""

import itertools
import json
import queue
import subprocess
import threading
from pathlib import Path

SERVER = Path(__file__).parent / "node_modules/yaml-language-server/bin/yaml-language-server"
_PATIENCE = 60
# With both stores off, the server contacts nothing.
_SETTINGS = {
    "yaml": {
        "validate": True,
        "completion": True,
        "hover": True,
        "schemaStore": {"enable": False},
        "kubernetesCRDStore": {"enable": False},
    }
}


class Editor:
    def __init__(self, folder):
        self._folder, self._numbers, self._inbox = folder, itertools.count(1), queue.Queue()
        self._process = subprocess.Popen(
            ["node", SERVER, "--stdio"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def start(self):
        capabilities = {"workspace": {"configuration": True}}
        self._request("initialize", rootUri=self._folder.as_uri(), capabilities=capabilities)
        self._send(method="initialized", params={})
        self._wait(lambda message: message.get("method") == "workspace/configuration")

    def close(self):
        with self._process:
            self._process.kill()
            self._listener.join()

    def open(self, text):
        """Open `text` as a new file of the folder, and return the file's address."""
        uri = (self._folder / f"unsaved-{next(self._numbers)}.yaml").as_uri()
        document = {"uri": uri, "languageId": "yaml", "version": 1, "text": text}
        self._send(method="textDocument/didOpen", params={"textDocument": document})
        return uri

    def diagnostics(self, *texts):
        """For each text, the line and the message of everything that is underlined."""
        found = dict.fromkeys(map(self.open, texts))
        while None in found.values():
            report = self._wait(lambda m: m.get("method") == "textDocument/publishDiagnostics")
            if (uri := report["params"]["uri"]) in found:
                listed = report["params"]["diagnostics"]
                found[uri] = [(d["range"]["start"]["line"], d["message"]) for d in listed]
        return list(found.values())

    def at_cursor(self, method, text):
        """The answer to a request at the `|` in `text`."""
        before, after = text.split("|")
        position = {"line": before.count("\n"), "character": len(before.rpartition("\n")[2])}
        document = {"uri": self.open(before + after)}
        return self._request(f"textDocument/{method}", textDocument=document, position=position)

    def _request(self, method, **params):
        number = next(self._numbers)
        self._send(id=number, method=method, params=params)
        return self._wait(lambda m: m.get("id") == number and "method" not in m)["result"]

    def _wait(self, wanted):
        while True:
            message = self._inbox.get(timeout=_PATIENCE)
            assert message is not None, "the server has exited"
            if message.get("method") == "workspace/configuration":
                sections = [item["section"] for item in message["params"]["items"]]
                self._send(id=message["id"], result=[_SETTINGS.get(name, {}) for name in sections])
            elif "method" in message and "id" in message:
                self._send(id=message["id"], result=None)
            if wanted(message):
                return message

    def _send(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self._process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self._process.stdin.flush()

    def _listen(self):
        while header := self._process.stdout.readline():
            if header.startswith(b"Content-Length:"):
                length = int(header.split(b":")[1])
            elif not header.strip():
                self._inbox.put(json.loads(self._process.stdout.read(length)))
        self._inbox.put(None)
