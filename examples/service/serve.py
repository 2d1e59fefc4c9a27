"""Serves a pack over HTTP, to this machine alone.

    python serve.py model.tunebench 8000
    curl localhost:8000/health
    curl localhost:8000/predict -d '{"input_ids": [[101, 7592, 102]]}'

A request names the model's inputs, and the answer names its outputs. It has no authentication, so
put it behind a proxy that has.
"""

import json
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import tunebench
from tunebench.errors import InputError

LARGEST_REQUEST = 64 << 20


class Handler(BaseHTTPRequestHandler):
    timeout = 30

    def do_GET(self):
        if self.path != "/health":
            return self.answer(HTTPStatus.NOT_FOUND, error="Try GET /health or POST /predict.")
        model = self.server.model
        return self.answer(HTTPStatus.OK, device=model.device, math=model.math)

    def do_POST(self):
        if self.path != "/predict":
            return self.answer(HTTPStatus.NOT_FOUND, error="Try GET /health or POST /predict.")
        try:
            outputs = self.server.model(**self.inputs())  # Threads may share a model.
        except (InputError, ValueError) as error:
            return self.answer(HTTPStatus.BAD_REQUEST, error=str(error))
        except tunebench.TunebenchError as error:
            return self.answer(HTTPStatus.INTERNAL_SERVER_ERROR, error=str(error))
        named = outputs if isinstance(outputs, dict) else {"output": outputs}
        return self.answer(HTTPStatus.OK, **{name: y.tolist() for name, y in named.items()})

    def inputs(self):
        length = int(self.headers.get("Content-Length", 0))
        if not 0 < length <= LARGEST_REQUEST:
            raise ValueError(f"A request has 1 to {LARGEST_REQUEST} bytes.")
        if not isinstance(inputs := json.loads(self.rfile.read(length)), dict):
            raise ValueError("A request is a JSON object, with an array for each input.")
        return inputs

    def answer(self, status, /, **fields):
        body = json.dumps(fields).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main(pack, port="8000"):
    # Before the port opens, so that a damaged pack or the wrong card stops the rollout.
    model = tunebench.load(pack)
    with ThreadingHTTPServer(("127.0.0.1", int(port)), Handler) as server:
        server.model = model
        print(f"Serving {model} on port {server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
