"""Mocks of the OpenAI-compatible APIs of vLLM 0.32 and SGLang 0.5.22, which serve tiny models on loopback.

Each rule cites the function of the server's source that it follows.
"""

import http.server
import json
import threading
from contextlib import contextmanager, suppress

import numpy as np
import tiny
import torch

API_KEY = "sk-ab/cd+SECRET"
MAX_MODEL_LEN = 66
BASE_NAME, ADAPTER_NAME = "tiny", "tuned"


class BadRequestError(Exception):
    """The server responds with status 400."""


class RequestHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_json(200, {"object": "list", "data": self.server.list_cards()})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.request_count = request_number = server.request_count + 1
        if self.headers["Authorization"] != f"Bearer {API_KEY}":
            return self.send_json(401, {})
        if status := server.inject_status(request_number):  # a negative status drops the connection
            return status > 0 and self.send_text(status, server.error_text)
        try:
            with server.lock:
                response = server.create_completion(body)
        except BadRequestError as error:
            return self.send_json(400, {"message": str(error)})
        self.send_json(200, response)

    def send_json(self, status, content):
        self.send_text(status, json.dumps(content, allow_nan=False))

    def send_text(self, status, text):
        with suppress(ConnectionError):  # the client may have aborted the request
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class MockServer(http.server.ThreadingHTTPServer):
    request_queue_size = 64
    owner = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.model, self.tokenizer, self.adapters = tiny.create_model(), tiny.create_tokenizer(), {}
        self.lock, self.request_count, self.token_count = threading.Lock(), 0, 0
        self.noise, self._rng = 0.0, np.random.default_rng(0)
        self.impossible_ids = []
        self.inject_status, self.error_text = lambda request_number: 0, f"Invalid key {API_KEY}"
        self.edit_echo = lambda echo: echo

    def list_cards(self):
        """Follow vLLM's `show_available_models` and SGLang's `available_models`."""
        base = {"id": BASE_NAME, "owned_by": self.owner, "parent": None, "max_model_len": MAX_MODEL_LEN}
        adapter = base | {"parent": BASE_NAME, "max_model_len": None}
        return [base, *(adapter | {"id": name} for name in self.adapters)]

    def compute_log_probs(self, model, ids):
        """Return the log-probability of each token after the first."""
        self.token_count += len(ids)
        with torch.no_grad():
            log_probs = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        values = log_probs.double().numpy() - self.noise * self._rng.random(len(ids) - 1)
        return np.where(np.isin(ids[1:], self.impossible_ids), -np.inf, values).tolist()

    def build_choices(self, echoes):
        choices = [
            {
                "index": index,
                "logprobs": self.edit_echo({"tokens": self.decode_ids(ids), "token_logprobs": values}),
            }
            for index, (ids, values) in enumerate(echoes)
        ]
        return choices[::-1]  # only `index` identifies the prompt

    def decode_ids(self, ids):
        return self.tokenizer.batch_decode([[token_id] for token_id in ids])


class MockVllm(MockServer):
    owner = "vllm"

    def create_completion(self, body):
        if (model := ({BASE_NAME: self.model} | self.adapters).get(body["model"])) is None:
            raise BadRequestError(f"The model {body['model']} does not exist.")
        echoes = []
        for prompt in body["prompt"]:
            if len(prompt) >= MAX_MODEL_LEN:  # InputProcessor._validate_prompt_len
                raise BadRequestError("The prompt is too long.")
            assert body["echo"]
            ids = prompt + [5] * body["max_tokens"]  # request_output_to_completion_response
            # _create_completion_logprobs
            values = [max(value, -9999.0) for value in self.compute_log_probs(model, ids)]
            echoes.append((ids, [None, *values]))
        return {"choices": self.build_choices(echoes)}


class MockSglang(MockServer):
    owner = "sglang"
    weight_version = "default"

    def create_completion(self, body):
        if body["max_tokens"] <= 0:  # CompletionRequest.validate_max_tokens_positive
            raise BadRequestError("max_tokens must be positive")
        adapter_name = body["model"].partition(":")[2]  # _parse_model_parameter, which ignores the rest
        if adapter_name and adapter_name not in self.adapters:
            raise BadRequestError(f"The adapter {adapter_name} is not loaded.")
        echoes = []
        for prompt in body["prompt"]:
            if len(prompt) >= MAX_MODEL_LEN - 1 - 5:  # TpModelWorker.get_worker_info, validate_input_length
                raise BadRequestError("The input is too long.")
            ids = prompt + [5] * body["max_tokens"]
            values = [None, *self.compute_log_probs(self.adapters.get(adapter_name, self.model), ids)]
            # _process_input_token_logprobs
            ids = [token_id if token_id < self.model.config.vocab_size - 1 else 0 for token_id in ids]
            start = 0 if body["echo"] and body["logprobs"] else len(prompt)  # _build_completion_response
            echoes.append((ids[start:], values[start:]))
        return {"choices": self.build_choices(echoes), "metadata": {"weight_version": self.weight_version}}


@contextmanager
def run_server(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
