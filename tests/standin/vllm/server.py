"""The endpoints that TRL calls. Run as `python -m vllm.server serve MODEL --host H --port P`."""

import argparse
import json
from http.server import BaseHTTPRequestHandler, HTTPServer

from safetensors.torch import load

from .engine import Engine

MAX_COMPLETION_PROMPTS = 1024
# Those of `CompletionRequest`'s fields that the stand-in honours.
FIELDS = {"model", "prompt", "n", "max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
FIELDS |= {"logprobs", "stop_token_ids", "return_token_ids", "return_tokens_as_token_ids"}


class Server(HTTPServer):
    def __init__(self, folder, host="127.0.0.1", port=0, context=None, lora=False):
        self.engine, self.lora, self.requests = Engine(folder, context), lora, []
        super().__init__((host, port), Handler)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        engine = self.server.engine
        config = {
            "model_config": {
                "logprobs_mode": "processed_logprobs",
                "quantization": None,
                "return_sampling_mask": False,
            },
            "lora_config": {"max_lora_rank": 64, "max_loras": 2} if self.server.lora else None,
            "parallel_config": {"data_parallel_size": 1},
            "weight_transfer_config": {"backend": "nccl"},
        }
        replies = {
            "/health": {},
            "/v1/models": {"data": [{"id": engine.folder, "root": engine.folder, "max_model_len": engine.context}]},
            "/server_info?config_format=json": {"vllm_config": config},
            "/get_world_size": {"world_size": 1},
        }
        self.reply(replies[self.path])

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/v1/completions":
            return self.complete(json.loads(body))
        if self.path == "/update_weights":
            self.server.engine.load(load(body))
        elif self.path == "/v1/load_lora_adapter":
            self.server.engine.load_adapter(json.loads(body)["lora_name"], json.loads(body)["lora_path"])
        elif self.path not in ("/reset_prefix_cache", "/reset_encoder_cache", "/v1/unload_lora_adapter"):
            return self.reply({}, 404)
        return self.reply({"success": True})

    def complete(self, request):
        self.server.requests.append(request)
        prompts = request["prompt"]
        try:
            if not 0 < len(prompts) <= MAX_COMPLETION_PROMPTS or request.keys() - FIELDS:
                raise ValueError("Too many or no prompts, or an unknown field.")
            answers = self.server.engine.sample(prompts, **request)
        except ValueError as error:
            return self.reply({"error": {"message": str(error), "type": "BadRequestError", "code": 400}}, 400)
        choices = []
        for index, (ids, logps) in enumerate(answers):
            names = [f"token_id:{id_}" for id_ in ids]
            tops = [{name: logp} for name, logp in zip(names, logps, strict=True)]
            logprobs = {"tokens": names, "token_logprobs": logps, "top_logprobs": tops}
            choices.append({"index": index, "token_ids": ids, "prompt_token_ids": prompts[index], "logprobs": logprobs})
        return self.reply({"choices": choices})

    def reply(self, content, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs=2)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int)
    parser.add_argument("--enable-lora", action="store_true")
    flags = parser.parse_known_args()[0]
    Server(flags.words[1], flags.host, flags.port, lora=flags.enable_lora).serve_forever()
