"""An OpenAI-compatible chat server: FastAPI, kvflow's scheduler and a Hugging Face model.

It serves /v1/chat/completions, /v1/models, /metrics, and the live state graph at /graph.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import signal
import sys
import time
import uuid
from typing import Literal

import anyio
import jinja2
import prometheus_client
import torch
import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvflow
from kvflow.integrations.prometheus import Collector
from kvflow.integrations.transformers import PagedModel, model_spec

MAX_BODY_BYTES = 4 << 20
STATUS_CODES = {
    kvflow.InvalidArgumentError: 400,
    kvflow.RequestTooLargeError: 400,
    kvflow.OverloadedError: 429,
}


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def for_template(self):
        text = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text if isinstance(text, str) else "\n".join(part.text for part in text),
        }


class Chat(BaseModel, extra="forbid"):  # An option that would be ignored is refused.
    model: str
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: dict[str, bool] | None = None
    user: str | None = None
    cache_salt: str | None = None  # Only requests with the same salt share prefixes.


class Sampler:
    def __init__(self, chat):
        self.temperature = 1.0 if chat.temperature is None else chat.temperature
        self.top_p = chat.top_p or 1.0
        self.random = torch.Generator()
        self.random.manual_seed(self.random.seed() if chat.seed is None else chat.seed)

    def __call__(self, logits):
        if self.temperature < 1e-5:
            return int(logits.argmax())
        chances = (logits.cpu() / self.temperature).softmax(-1)
        if self.top_p < 1:
            ranked, order = chances.sort(descending=True)
            chances[order[1:][ranked.cumsum(0)[:-1] >= self.top_p]] = 0
        return int(torch.multinomial(chances, 1, generator=self.random))


def sample(step, logits):
    return [step.requests[row].payload(logits[row]) for row in step.samples.nonzero()[0]]


async def run_engine(scheduler, paged):
    async for step in scheduler:
        try:
            logits = await paged.forward(step.batch, step.tokens)
            tokens = await anyio.to_thread.run_sync(sample, step, logits)
        except Exception as error:
            logging.exception("a step failed")
            await step.fail(error)
        else:
            await step.report(tokens)


async def text_of(generation, tokenizer):
    """Its text, in pieces. A character can span tokens, and a token's spacing needs the last."""

    def decode(tokens):
        return tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    sent, held = [], []
    async for token in generation:
        held.append(token)
        text = decode(sent + held)[len(decode(sent)) :]
        if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text
            sent, held = held, []
    if text := decode(sent + held)[len(decode(sent)) :]:
        yield text


def usage_of(generation):
    prompt, completion = len(generation.prompt), len(generation.tokens)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": generation.reused_tokens},
    }


def error_body(message, status):
    kind = {400: "invalid_request_error", 429: "rate_limit_error"}.get(status, "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


async def events(generation, pieces, header, include_usage):
    def event(**fields):
        return f"data: {json.dumps({**header, 'object': 'chat.completion.chunk', **fields})}\n\n"

    def delta(finish_reason=None, **fields):
        return event(choices=[{"index": 0, "delta": fields, "finish_reason": finish_reason}])

    yield delta(role="assistant", content="")
    try:
        async for text in pieces:
            yield delta(content=text)
    except kvflow.KVFlowError as error:
        yield f"data: {json.dumps(error_body(str(error), 500))}\n\n"
        return
    yield delta(generation.finish_reason)
    if include_usage:
        yield event(choices=[], usage=usage_of(generation))
    yield "data: [DONE]\n\n"


async def cancel_on_disconnect(request, generation):
    """The server also reports a disconnect once the response is complete."""
    async with generation:
        while (await request.receive())["type"] != "http.disconnect":
            pass


def create_app(model, tokenizer, manager, scheduler, tasks):
    app = FastAPI(title="kvflow")
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector(manager))
    stop = model.generation_config.eos_token_id or tokenizer.eos_token_id or []
    name, started = model.name_or_path, int(time.time())

    def tokenize(chat):
        messages = [message.for_template() for message in chat.messages]
        try:
            return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        except (jinja2.TemplateError, TypeError, UnicodeError) as error:
            raise kvflow.InvalidArgumentError(f"cannot read the messages: {error!r}") from None

    @app.post("/v1/chat/completions")
    async def complete(chat: Chat, request: Request):
        prompt = await anyio.to_thread.run_sync(tokenize, chat)
        room = max(1, manager.max_sequence_length - len(prompt))
        generation = scheduler.submit(
            prompt,
            max_new_tokens=chat.max_completion_tokens or chat.max_tokens or room,
            stop_tokens=stop if isinstance(stop, list) else [stop],
            payload=Sampler(chat),
            salt=chat.cache_salt,
            request_id=f"chatcmpl-{uuid.uuid4().hex}",
        )
        tasks.start_soon(cancel_on_disconnect, request, generation)
        pieces = text_of(generation, tokenizer)
        header = {"id": generation.request_id, "created": int(time.time()), "model": name}
        if chat.stream:
            include_usage = (chat.stream_options or {}).get("include_usage")
            stream = events(generation, pieces, header, include_usage)
            return StreamingResponse(stream, media_type="text/event-stream")
        message = {"role": "assistant", "content": "".join([text async for text in pieces])}
        choice = {"index": 0, "message": message, "finish_reason": generation.finish_reason}
        usage = usage_of(generation)
        return {**header, "object": "chat.completion", "choices": [choice], "usage": usage}

    @app.get("/v1/models")
    async def models():
        served = {"id": name, "object": "model", "created": started, "owned_by": "kvflow"}
        return {"object": "list", "data": [served]}

    @app.get("/metrics")
    async def metrics():
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/graph")
    async def graph():
        return Response(manager.graph().svg(), media_type="image/svg+xml", headers={"Refresh": "1"})

    @app.exception_handler(kvflow.KVFlowError)
    async def refuse(request, error):
        status = STATUS_CODES.get(type(error), 500)
        return JSONResponse(error_body(str(error), status), status)

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(request, error):
        first = error.errors()[0]
        message = f"{'.'.join(map(str, first['loc']))!a}: {first['msg']}"
        return JSONResponse(error_body(message, 400), 400)

    return app


@contextlib.asynccontextmanager
async def running_app(model, tokenizer, manager, **limits):
    """The app, for as long as its scheduler and its engine run."""
    paged = PagedModel(model, manager)
    async with kvflow.Scheduler(manager, **limits) as scheduler, anyio.create_task_group() as tasks:
        tasks.start_soon(run_engine, scheduler, paged)
        yield create_app(model, tokenizer, manager, scheduler, tasks)
        tasks.cancel_scope.cancel()


async def serve(model, tokenizer, args):
    config = kvflow.Config(
        model_spec(model),
        device=args.device,
        device_size=args.device_size,
        host_size=args.host_size,
        disk_path=args.disk_path,
        disk_size=args.disk_size,
        admission="max_utilization",  # Most clients ask for far more tokens than they use.
    )
    limits = {"max_waiting": args.max_waiting, "max_batch_tokens": args.max_batch_tokens}
    async with (
        kvflow.KVCacheManager(config) as manager,
        running_app(model, tokenizer, manager, **limits) as app,
    ):
        settings = uvicorn.Config(app, args.host, args.port, timeout_graceful_shutdown=10)
        server = uvicorn.Server(settings)
        # uvicorn raises the signal again as it returns, which would skip the manager's close.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        with contextlib.suppress(SystemExit):  # It has logged why it cannot listen.
            await server.serve()
    return 0 if server.started else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--device-size", default="512MiB")
    parser.add_argument("--host-size", default="512MiB")
    parser.add_argument("--disk-path", help="a folder that keeps prefixes across restarts")
    parser.add_argument("--disk-size")
    parser.add_argument("--max-waiting", type=int, default=256, help="more get a 429")
    parser.add_argument("--max-batch-tokens", type=int, default=512)
    args = parser.parse_args()
    if not 0 <= args.port < 2**16:
        parser.error("--port must be from 0 to 65535")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        tokenizer.get_chat_template()
        dtype = torch.float32 if args.device == "cpu" else "auto"
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)
    except (OSError, ValueError, RuntimeError, AssertionError) as error:
        return f"cannot load {args.model} on {args.device}: {error}"
    try:
        status = asyncio.run(serve(model, tokenizer, args))
    except* kvflow.KVFlowError as errors:
        status = f"kvflow: {errors.exceptions[0]}"
    return status


if __name__ == "__main__":
    sys.exit(main())
