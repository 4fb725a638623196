"""An OpenAI-compatible server: FastAPI, kvflow's scheduler and a Hugging Face model.

It serves /v1/chat/completions, /v1/completions, /v1/models, /health, /metrics, and the live state
graph at /graph.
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
from collections import Counter
from typing import Annotated, Literal

import anyio
import jinja2
import prometheus_client
import torch
import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field, StrictInt, model_validator
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvflow
from kvflow.integrations.prometheus import Collector
from kvflow.integrations.transformers import PagedModel, model_spec

MAX_BODY_BYTES = 4 << 20
MAX_CHOICES = 128
# Clients send these unasked. They are accepted with the values that change nothing.
NEUTRAL = {
    "best_of": [1],
    "echo": [False],
    "logit_bias": [{}],
    "logprobs": [False],
    "parallel_tool_calls": [False, True],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
}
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


Stop = Annotated[str, Field(max_length=1000)]


class Options(BaseModel, extra="forbid"):  # An option that would be ignored is refused.
    model: str
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[str, bool | None] = {}
    user: str | None = None
    metadata: dict[str, str] | None = None
    cache_salt: str | None = None  # Only requests with the same salt share prefixes.

    @model_validator(mode="before")
    @classmethod
    def drop_defaults(cls, body):
        def is_default(name, value):
            return value is None or any(
                type(value) is type(one) and value == one for one in NEUTRAL.get(name, ())
            )

        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if not is_default(name, value)}


class Chat(Options):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)


class Completion(Options):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int = Field(16, ge=1)


class Sampler:
    def __init__(self, options, index):
        self.options, self.counts, self.random = options, Counter(), torch.Generator()
        seed = self.random.seed() if options.seed is None else options.seed
        self.random.manual_seed((seed + index) % 2**64)

    def __call__(self, logits):
        options, logits = self.options, logits.to("cpu", torch.float32, copy=True)
        if options.frequency_penalty or options.presence_penalty:
            counts = torch.tensor(list(self.counts.values()))
            logits[list(self.counts)] -= (
                counts * options.frequency_penalty + options.presence_penalty
            )
        self.counts[token := self.draw(logits)] += 1
        return token

    def draw(self, logits):
        if self.options.temperature < 1e-5:
            return int(logits.argmax())
        chances = (logits / self.options.temperature).softmax(-1)
        if self.options.top_p < 1:
            ranked, order = chances.sort(descending=True)
            chances[order[1:][ranked.cumsum(0)[:-1] >= self.options.top_p]] = 0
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


class Choice:
    """One answer, as text."""

    def __init__(self, generation, tokenizer, stop):
        self.generation, self.tokenizer = generation, tokenizer
        self.stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        self.finish_reason = None

    async def pieces(self):
        """Its text up to the first stop. What may be the start of one is held back."""
        held, longest = "", max(map(len, self.stops), default=0)
        async with contextlib.aclosing(text_of(self.generation, self.tokenizer)) as decoded:
            async for text in decoded:
                held += text
                if found := [held.index(stop) for stop in self.stops if stop in held]:
                    self.generation.cancel()
                    held, self.finish_reason = held[: min(found)], "stop"
                    break
                safe = max(0, len(held) - longest)
                while held[safe:] and not any(stop.startswith(held[safe:]) for stop in self.stops):
                    safe += 1
                if safe:
                    yield held[:safe]
                    held = held[safe:]
        if held:
            yield held
        self.finish_reason = self.finish_reason or self.generation.finish_reason

    async def text(self):
        return "".join([piece async for piece in self.pieces()])


def usage_of(choices, n):
    """The samples of one prompt count it once."""
    firsts = [choice.generation for choice in choices[::n]]
    prompt, completion = (
        sum(len(one.prompt) for one in firsts),
        sum(len(one.generation.tokens) for one in choices),
    )
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(one.reused_tokens for one in firsts)},
    }


def error_body(message, status):
    kind = {400: "invalid_request_error", 429: "rate_limit_error"}.get(status, "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


async def events(choices, header, options):
    chat = isinstance(options, Chat)
    kind = "chat.completion.chunk" if chat else "text_completion"

    def event(**fields):
        return f"data: {json.dumps({**header, 'object': kind, **fields})}\n\n"

    def delta(index, finish_reason=None, **fields):
        news = {"delta": fields} if chat else {"text": fields.get("content", ""), "logprobs": None}
        return event(choices=[{"index": index, **news, "finish_reason": finish_reason}])

    unfinished = {index: choice.pieces() for index, choice in enumerate(choices)}
    for index in unfinished if chat else ():
        yield delta(index, role="assistant", content="")
    try:
        while unfinished:
            for index, pieces in list(unfinished.items()):
                if (text := await anext(pieces, None)) is not None:
                    yield delta(index, content=text)
                else:
                    del unfinished[index]
                    yield delta(index, choices[index].finish_reason)
    except kvflow.KVFlowError as error:
        yield f"data: {json.dumps(error_body(str(error), 500))}\n\n"
        return
    if options.stream_options.get("include_usage"):
        yield event(choices=[], usage=usage_of(choices, options.n))
    yield "data: [DONE]\n\n"


async def cancel_on_disconnect(request, generations):
    """The server also reports a disconnect once the response is complete."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        for generation in generations:
            generation.cancel()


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

    def tokenize_prompts(prompt):
        single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        try:
            prompts = [
                tokenizer(one)["input_ids"] if isinstance(one, str) else one
                for one in ([prompt] if single else prompt)
            ]
        except (TypeError, UnicodeError):
            raise kvflow.InvalidArgumentError("the prompt is not valid Unicode") from None
        vocabulary = model.get_input_embeddings().num_embeddings
        if any(not 0 <= token < vocabulary for one in prompts for token in one):
            raise kvflow.InvalidArgumentError(f"token ids must be from 0 to {vocabulary - 1}")
        return prompts

    async def answer(prompts, options, max_tokens, request):
        if len(prompts) * options.n > MAX_CHOICES:
            raise kvflow.InvalidArgumentError(f"ask for at most {MAX_CHOICES} answers at once")
        chat = isinstance(options, Chat)
        request_id, generations = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}", []
        tasks.start_soon(cancel_on_disconnect, request, generations)
        try:
            for number, prompt in enumerate(prompts):
                generations += scheduler.submit(
                    prompt,
                    n=options.n,
                    max_new_tokens=max_tokens or max(1, manager.max_sequence_length - len(prompt)),
                    stop_tokens=stop if isinstance(stop, list) else [stop],
                    salt=options.cache_salt,
                    request_id=f"{request_id}-{number}",
                )
        except kvflow.KVFlowError:
            for generation in generations:  # They have no sampler, and would fail a whole step.
                generation.cancel()
            raise
        for index, generation in enumerate(generations):
            generation.payload = Sampler(options, index)
        choices = [Choice(generation, tokenizer, options.stop) for generation in generations]
        header = {"id": request_id, "created": int(time.time()), "model": name}
        if options.stream:
            stream = events(choices, header, options)
            return StreamingResponse(stream, media_type="text/event-stream")
        # Read together, so that each ends as soon as it meets a stop.
        texts = await asyncio.gather(*(choice.text() for choice in choices))
        answers = [
            {"index": index, "finish_reason": choice.finish_reason, "logprobs": None}
            | ({"message": {"role": "assistant", "content": text}} if chat else {"text": text})
            for index, (choice, text) in enumerate(zip(choices, texts, strict=True))
        ]
        kind = "chat.completion" if chat else "text_completion"
        return {**header, "object": kind, "choices": answers, "usage": usage_of(choices, options.n)}

    @app.post("/v1/chat/completions")
    async def chat(chat: Chat, request: Request):
        prompt = await anyio.to_thread.run_sync(tokenize, chat)
        return await answer([prompt], chat, chat.max_completion_tokens or chat.max_tokens, request)

    @app.post("/v1/completions")
    async def complete(completion: Completion, request: Request):
        prompts = await anyio.to_thread.run_sync(tokenize_prompts, completion.prompt)
        return await answer(prompts, completion, completion.max_tokens, request)

    @app.get("/health")
    async def health():
        """It answers as long as the engine runs: a failed engine ends the server."""
        stats = scheduler.stats()
        return {"status": "ok", "running": stats.running, "waiting": stats.waiting}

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
