"""A model behind HTTP on loopback, with the faults of two real servers on request."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from work import torch

WIDTH, VOCABULARY, LONGEST_PROMPT, SAMPLED_POSITIONS = 64, 8_000, 1024, 64


class Engine:
    def __init__(self):
        layers = [torch.nn.Linear(WIDTH, WIDTH, dtype=torch.half) for _ in range(4)]
        self.body = torch.nn.Sequential(*layers).cuda()
        self.head = torch.nn.Linear(WIDTH, VOCABULARY, bias=False, dtype=torch.half).cuda()
        self.cache = None

    def decode(self, steps, autograd):
        """As bentoml/OpenLLM#275: the main thread's no_grad does not reach a worker thread."""
        with torch.set_grad_enabled(autograd):
            state = torch.ones(1024, WIDTH, dtype=torch.half, device="cuda")
            for _ in range(steps):
                state = self.body(state)

    @torch.inference_mode()
    def prefill(self, tokens, prompt_logprobs):
        hidden = self.body(torch.ones(tokens, WIDTH, dtype=torch.half, device="cuda"))
        self.head(hidden if prompt_logprobs else hidden[-SAMPLED_POSITIONS:])

    def profile_and_fill(self, prompt_logprobs):
        """As vLLM: whatever the profile run does not need becomes the cache."""
        self.cache = None
        torch.cuda.empty_cache()  # or a kept workspace could land in that block, and pin it
        self.prefill(1, False)  # so that the cuBLAS workspace is there already
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.prefill(LONGEST_PROMPT, prompt_logprobs)
        needed = torch.cuda.max_memory_allocated() - before
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        self.cache = torch.empty(free - needed - total // 10, dtype=torch.uint8, device="cuda")
        return {"needed": needed, "cache": self.cache.numel(), "total": total}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = getattr(self.server.engine, self.path[1:])(**arguments)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.engine = Engine()
    print(server.server_port, flush=True)
    server.serve_forever()
