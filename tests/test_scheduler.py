import pytest
from serving import MODELS, POLICIES, config, expected, prompt, serving


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("host_pages", "drafts", "overlap"), [(0, 0, False), (64, 3, False), (64, 0, True)]
)
async def test_every_request_gets_its_own_tokens(policy, model, host_pages, drafts, overlap):
    settings = config(
        32, model, host_pages=host_pages, admission=policy, draft_tokens=drafts, max_chunk_tokens=32
    )
    async with serving(settings, max_batch_tokens=48, min_shared_tokens=16) as (scheduler, engine):
        prompts = [prompt(0, 20 * (n % 3)) + prompt(n, 5 + 3 * n) for n in range(8)]
        requests = [scheduler.submit(one, max_new_tokens=40) for one in prompts]
        await engine.finish(*requests, overlap=overlap)
        for one, request in zip(prompts, requests, strict=True):
            assert [token async for token in request] == expected(one, 40)
            assert request.finish_reason == "length"
        assert max(tokens for _, tokens in engine.sizes) <= 48
        if policy == "guaranteed":
            assert scheduler.stats().suspensions == scheduler.stats().drops == 0
