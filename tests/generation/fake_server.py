"""A loopback server that answers as vLLM 0.35 or llama.cpp does, decoding greedily with plain forward passes."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch


class Refusal(Exception):
    """Its arguments are the status and the message."""


@contextmanager
def serve(reply, cards=({"id": "served"},)):
    """`reply(body)` gives a JSON object, or a list of events. The server's `seen` lists each header set and body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append((self.headers, None))
            self.send(200, {"object": "list", "data": list(cards)})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.seen.append((self.headers, body))
            try:
                self.send(200, reply(body))
            except Refusal as refusal:
                self.send(refusal.args[0], {"error": {"message": refusal.args[1]}})

        def send(self, status, content):
            streamed = isinstance(content, list)
            self.send_response(status)
            self.send_header("content-type", "text/event-stream" if streamed else "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            events = [*map(json.dumps, content), "[DONE]"] if streamed else []
            self.wfile.write(("".join(f"data: {event}\n\n" for event in events) or json.dumps(content)).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def completions(model, tokenizer, dialect, context=512):
    @torch.no_grad()
    def reply(body):
        prompt, written = body["prompt"], []
        if body["max_tokens"] < 1 or len(prompt) + body["max_tokens"] > context:
            raise Refusal(400, f"This model's maximum context length is {context} tokens.")
        while len(written) < body["max_tokens"] and tokenizer.eos_token_id not in written:
            logprobs = model(torch.tensor([prompt + written])).logits[0, -1].log_softmax(-1)
            written.append(logprobs.argmax().item())

        def piece(ids):
            text = tokenizer.decode(ids, skip_special_tokens=True)
            return {"text": text} | ({"token_ids": ids} if dialect == "vllm" and body.get("return_token_ids") else {})

        end = {"finish_reason": "stop" if tokenizer.eos_token_id in written else "length"}
        usage = {"usage": {"completion_tokens": len(written)}}
        if body.get("logprobs") and dialect == "vllm":
            listed = {f"token_id:{id_}": logprobs[id_].item() for id_ in written + body["logprob_token_ids"]}
            end["logprobs"] = {"top_logprobs": [listed]}
        elif body.get("logprobs"):
            top = [{"id": id_, "logprob": logprobs[id_].item()} for id_ in logprobs.topk(body["logprobs"])[1].tolist()]
            end["logprobs"] = {"content": [{"top_logprobs": top}]}
        if not body.get("stream"):
            return {"choices": [piece(written) | end]} | usage
        events = [{"choices": [piece([id_])]} for id_ in written]
        return [*events, {"choices": [piece([]) | end]}, {"choices": []} | usage]

    return reply


def chat_reply(message, finish_reason="stop"):
    return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": {"completion_tokens": 7}}
