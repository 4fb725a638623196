"""The chat script and the server, on a tiny random model whose tokens are single bytes."""

import asyncio
import contextlib
import functools
import importlib.util
import random
import re
import signal
import socket
import sys
import threading
from pathlib import Path

import anyio
import pytest
from tiny_models import generated, tiny_model, transformers

import kvflow
from kvflow.integrations.transformers import model_spec

tokenizers = pytest.importorskip("tokenizers")

EXAMPLES = Path(__file__).parents[2] / "examples"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
END = 256


@functools.cache
def example(name):
    spec = importlib.util.spec_from_file_location(f"example_{name}", EXAMPLES / f"{name}.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token="<end>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="module")
def model():
    model = tiny_model("llama", num_hidden_layers=2, vocab_size=END + 1)
    model.generation_config.eos_token_id = END
    return model


@pytest.fixture(scope="module")
def folder(model, tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def run_generate(folder, *options):
    sizes = ["--device-size", "600 tokens", "--max-new-tokens", "8"]
    example("generate").main(["--model", folder, "--check", *sizes, *options])


def test_generate_reuses_offloads_restores_and_agrees_with_transformers(folder, capsys):
    run_generate(folder)
    printed = capsys.readouterr().out
    assert "check passed: all 12 replies" in printed
    for figure in ("reused", "offloaded", "restored"):
        assert int(re.search(rf"^{figure} tokens: +(\d+)$", printed, re.MULTILINE)[1]) > 0


def test_generate_fails_its_check_when_pages_are_wrong(folder, monkeypatch):
    class Forgetful(example("generate").PagedModel):
        async def forward(self, batch, tokens):
            self._pools.kv[0].zero_()
            return await super().forward(batch, tokens)

    monkeypatch.setattr(example("generate"), "PagedModel", Forgetful)
    with pytest.raises(SystemExit, match="check failed"):
        run_generate(folder, "--users", "1")


@pytest.mark.parametrize("size", ["64 tokens", "plenty"])
def test_generate_explains_a_size_that_cannot_work(folder, size):
    with pytest.raises(SystemExit, match=r"^kvflow: .*(size|tokens)"):
        run_generate(folder, "--device-size", size)


@pytest.fixture
def server():
    for package in ("fastapi", "openai", "prometheus_client", "uvicorn"):
        pytest.importorskip(package)
    return example("server")


@pytest.fixture
def openai(server):
    return sys.modules["openai"]


def client_of(openai, port):
    return openai.AsyncOpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
    )


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def serving(server, openai, model, tokenizer):
    """Serves on loopback. Afterwards no request may be left, and no page in use."""

    @contextlib.asynccontextmanager
    async def serve(**limits):
        config = kvflow.Config(
            model_spec(model),
            device="cpu",
            device_size="1500 tokens",
            host_size="1500 tokens",
            admission="max_utilization",
        )
        async with (
            kvflow.KVCacheManager(config) as manager,
            server.running_app(model, tokenizer, manager, **limits) as app,
        ):
            listener = socket.create_server(("127.0.0.1", 0))
            http = server.uvicorn.Server(server.uvicorn.Config(app, log_config=None))
            task = asyncio.create_task(http.serve([listener]))
            try:
                async with client_of(openai, listener.getsockname()[1]) as client:
                    yield client, manager
                await until(lambda: not live_requests(manager) + manager.stats().pages_in_use)
                manager.audit()
            finally:
                http.should_exit = True
                await task

    return serve


def live_requests(manager):
    return sum(count for state, count in manager.stats().states.items() if state != "released")


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def expected(model, tokenizer):
    def reply(messages, count):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        return tokenizer.decode(generated(model, prompt, count)[0], skip_special_tokens=True)

    return reply


def ask(client, messages, **options):
    options = {"temperature": 0, "max_tokens": 24, **options}
    return client.chat.completions.create(model="any", messages=messages, **options)


def text_in(chunks):
    return "".join(one.choices[0].delta.content or "" for one in chunks if one.choices)


async def test_streamed_turns_get_the_right_text_and_reuse_the_last(serving, expected):
    messages, last_prompt = [], 0
    async with serving() as (client, _):
        for question in ("¿Qué tal?", "你好 🙂", "And then?"):
            messages.append(user(question))
            stream = await ask(
                client, messages, stream=True, stream_options={"include_usage": True}
            )
            chunks = [chunk async for chunk in stream]
            whole = await ask(client, messages)
            assert text_in(chunks) == whole.choices[0].message.content == expected(messages, 24)
            assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason
            usage = chunks[-1].usage
            assert last_prompt <= usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens
            assert whole.usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
            last_prompt = usage.prompt_tokens
            messages.append({"role": "assistant", "content": text_in(chunks)})
        salted = await ask(client, messages, extra_body={"cache_salt": "another tenant"})
        assert salted.usage.prompt_tokens_details.cached_tokens == 0


async def test_a_character_that_spans_tokens_is_sent_whole(server, tokenizer):
    async def pieces_of(tokens):
        async def stream():
            for token in tokens:
                yield token

        return [piece async for piece in server.text_of(stream(), tokenizer)]

    tokens = tokenizer.encode("é 你🙂")
    assert await pieces_of([*tokens, END]) == ["é", " ", "你", "🙂"]
    assert await pieces_of(tokens[:-1]) == ["é", " ", "你", "\N{REPLACEMENT CHARACTER}"]


async def test_of_200_clients_half_disconnect_and_the_rest_get_the_right_text(serving, expected):
    chats = [[user(f"A question about the number {n}.")] for n in range(10)]
    replies = [expected(chat, 24) for chat in chats]
    seeded = random.Random(0)

    async def stay(number):
        chunks = [chunk async for chunk in await ask(client, chats[number], stream=True)]
        assert text_in(chunks) == replies[number]

    async def leave(number, seconds, chunks):
        with anyio.move_on_after(seconds):
            if chunks is None:
                await ask(client, chats[number], max_tokens=900)
                return
            async with await ask(client, chats[number], max_tokens=900, stream=True) as stream:
                for _ in range(chunks):
                    await anext(stream, None)

    async with serving(max_batch_tokens=256) as (client, manager):
        async with anyio.create_task_group() as clients:
            for number in range(100):
                clients.start_soon(stay, number % 10)
                chunks = seeded.choice([None, *range(8)])
                clients.start_soon(leave, number % 10, seeded.uniform(0, 3), chunks)
        events = {event for _, event, _ in manager.stats().transitions}
        assert {"cancel", "finish"} <= events


@contextlib.contextmanager
def engine_held(model):
    """Yields two functions: one stops the model's thread in its next pass, one lets it go on."""
    armed, opened = threading.Event(), threading.Event()

    def wait(*_):
        if armed.is_set():
            opened.wait(30)

    hook = model.register_forward_pre_hook(wait)
    try:
        yield armed.set, opened.set
    finally:
        opened.set()
        hook.remove()


@pytest.mark.parametrize("stream", [False, True])
async def test_overload_is_a_429_and_a_waiting_client_may_leave(serving, model, openai, stream):
    with engine_held(model) as (hold, let_go):
        async with serving(max_waiting=1) as (client, manager):
            hold()
            running = asyncio.create_task(ask(client, [user("first")]))
            await until(lambda: manager.stats().requests == 1)
            waiting = asyncio.create_task(ask(client, [user("second")], stream=stream))
            await until(lambda: live_requests(manager) == 2)
            with pytest.raises(openai.RateLimitError, match="retry later"):
                await ask(client, [user("third")], stream=stream)
            if stream:
                await (await waiting).close()
            waiting.cancel()
            await until(lambda: live_requests(manager) == 1)
            let_go()
            assert (await running).usage.completion_tokens


async def test_a_failed_pass_is_an_error_for_its_clients_alone(serving, model, openai, expected):
    failures, chat = [], [user("Hello")]
    hook = model.register_forward_hook(lambda *_: 1 / failures.pop() if failures else None)
    async with serving() as (client, _):
        hook.remove()
        failures += [0, 0]
        with pytest.raises(openai.InternalServerError, match="forward pass failed"):
            await ask(client, chat)
        with pytest.raises(openai.APIError, match="forward pass failed"):
            [chunk async for chunk in await ask(client, chat, stream=True)]
        assert (await ask(client, chat)).choices[0].message.content == expected(chat, 24)


async def test_a_request_that_cannot_be_served_is_a_400(serving, openai):
    async with serving() as (client, _):
        for messages, options, cause in [
            ([user("x" * 2000)], {"max_tokens": None}, "1,?024"),
            ([user("Hi")], {"max_tokens": 2000, "stream": True}, "1,?024"),
            ([user("Hi")], {"max_tokens": 10**30}, "tokens"),
            ([], {}, "messages"),
            ([user("Hi")], {"logprobs": True}, "logprobs"),
            ([user("Hi")], {"temperature": -1}, "temperature"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                await ask(client, messages, **options)
        for body in (b"{", rb'{"model": "", "messages": [{"role": "user", "content": "\ud800"}]}'):
            with pytest.raises(openai.BadRequestError):
                await client.post("/chat/completions", content=body, cast_to=object)


async def test_what_clients_send_by_default_changes_nothing(serving, expected):
    defaults = {"stop": None, "frequency_penalty": 0, "presence_penalty": 0.0, "n": 1}
    defaults |= {"logprobs": False, "logit_bias": {}, "tools": None, "seed": None, "top_p": 1}
    async with serving() as (client, _):
        answer = await ask(client, [user("Hello")], **defaults)
        assert answer.choices[0].message.content == expected([user("Hello")], 24)
        assert (await client.get(f"{client.base_url}../health", cast_to=object))["status"] == "ok"


async def test_a_stop_ends_the_text_even_across_tokens(serving, expected):
    chat = [user("Hello")]
    whole = expected(chat, 24)
    stop = whole[4:7]
    async with serving() as (client, _):
        answer = (await ask(client, chat, stop=stop)).choices[0]
        chunks = [one async for one in await ask(client, chat, stop=["", stop], stream=True)]
        assert answer.message.content == text_in(chunks) == whole[: whole.index(stop)]
        assert answer.finish_reason == chunks[-1].choices[0].finish_reason == "stop"
        assert (await ask(client, chat, stop=whole[-2:] + "never")).choices[
            0
        ].message.content == whole


async def test_n_samples_differ_and_count_their_prompt_once(serving):
    async with serving() as (client, _):
        options = {"n": 3, "temperature": 1, "seed": 5}
        answer = await ask(client, [user("Hello")], **options)
        texts = [choice.message.content for choice in answer.choices]
        assert len(set(texts)) == 3
        assert (
            answer.usage.prompt_tokens == (await ask(client, [user("Hello")])).usage.prompt_tokens
        )
        chunks = [one async for one in await ask(client, [user("Hello")], stream=True, **options)]
        for index, text in enumerate(texts):
            assert text_in(one for one in chunks if one.choices[0].index == index) == text


async def test_completions_take_text_tokens_or_several_prompts(serving, tokenizer, openai):
    async with serving() as (client, _):

        def complete(prompt, **options):
            return client.completions.create(model="any", prompt=prompt, temperature=0, **options)

        text = (await complete("Once upon")).choices[0].text
        assert text
        assert (await complete(tokenizer.encode("Once upon"))).choices[0].text == text
        assert [one.text for one in (await complete(["Hm", "Once upon"], n=2)).choices[2:]] == [
            text
        ] * 2
        assert (
            "".join([one.choices[0].text async for one in await complete("Once upon", stream=True)])
            == text
        )
        assert (await complete("Once upon", frequency_penalty=-2)).choices[0].text != text
        for prompt in ([], [10**6], ["fine", ""]):
            with pytest.raises(openai.BadRequestError):
                await complete(prompt)


async def test_a_refused_prompt_takes_the_others_of_its_call_with_it(
    serving, server, openai, monkeypatch
):
    async def too_late(request, generations):
        pass

    # Its earlier prompts must not reach a step, which would fail for every client in it.
    monkeypatch.setattr(server, "cancel_on_disconnect", too_late)
    async with serving() as (client, manager):
        with pytest.raises(openai.BadRequestError):
            await client.completions.create(model="any", prompt=["fine", ""])
        await until(lambda: not live_requests(manager))
        assert manager.stats().requests == 0


async def test_sampling_follows_the_seed_and_top_p(serving, expected):
    chat = [user("Hello")]
    async with serving() as (client, _):

        async def sampled(**options):
            return (await ask(client, chat, temperature=1, **options)).choices[0].message.content

        assert await sampled(seed=1) == await sampled(seed=1) != await sampled(seed=2)
        assert await sampled(top_p=1e-6) == await sampled(top_p=0) == expected(chat, 24)


async def test_metrics_the_graph_and_the_model_list_are_served(serving):
    async with serving() as (client, _):
        await ask(client, [user("Hello")])
        root = str(client.base_url).removesuffix("v1/")
        assert "kvflow_requests_total 1.0" in await client.get(root + "metrics", cast_to=str)
        assert "<svg" in await client.get(root + "graph", cast_to=str)
        assert len((await client.models.list()).data) == 1


async def test_sigterm_finishes_the_stream_and_writes_prefixes_to_disk(
    openai, folder, model, tokenizer, expected, tmp_path
):
    chat = [user("A question that is long enough to fill two blocks.")]
    sizes = ["--device-size", "1MiB", "--host-size", "0", "--disk-size", "16MiB"]
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, EXAMPLES / "server.py", "--model", folder, "--port", "0"],
        *["--disk-path", tmp_path, *sizes],
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        with anyio.fail_after(120):
            log = await process.stderr.readuntil(b"running on http://127.0.0.1:")
            async with client_of(openai, int(await process.stderr.readuntil(b" "))) as client:
                stream = await ask(client, chat, stream=True)
                process.send_signal(signal.SIGTERM)
                assert text_in([chunk async for chunk in stream]) == expected(chat, 24)
            log += await process.stderr.read()
            assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()
    assert b"Traceback" not in log
    spec = model_spec(transformers.AutoModelForCausalLM.from_pretrained(folder))
    config = kvflow.Config(
        spec, device="cpu", device_size="1MiB", disk_path=tmp_path, disk_size="16MiB"
    )
    async with kvflow.KVCacheManager(config) as manager:
        assert await manager.probe(tokenizer.apply_chat_template(chat)["input_ids"]) >= 48
