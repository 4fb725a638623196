import asyncio
import json

import pytest
import servers

import kvflow
from kvflow.cli.main import main
from kvflow.testing import FakeEngine, checked_manager

HF = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 64}
PROMPT = list(range(161))


@pytest.fixture(params=["disk", "remote"])
def place(request, tmp_path):
    """The command's argument, the manager's settings, and a way to damage one page."""
    if request.param == "disk":

        def damage():
            with (tmp_path / "disk" / "kvflow.pages").open("r+b") as file:
                file.seek(5000)
                file.write(b"damage")

        yield str(tmp_path / "disk"), {"disk_path": tmp_path / "disk", "disk_size": "4MiB"}, damage
    else:
        with servers.server() as server:

            def damage():
                server.call("SETRANGE", server.call("KEYS", "*")[0], 100, "damage")

            yield server.url, {"remote_url": server.url}, damage


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(HF | {"torch_dtype": "float16"}))
    return lambda name: kvflow.ModelSpec.from_hf_config(tmp_path / "config.json", name=name)


def manager_of(model, settings):
    return checked_manager(kvflow.Config(model, device="cpu", device_size="1MiB", **settings))


def reused(model, settings):
    async def serve():
        async with manager_of(model, settings) as manager:
            return await FakeEngine(manager).serve(PROMPT)

    return asyncio.run(serve())


def report(capsys, *arguments, code=0):
    assert main(["cache", *arguments, "--json"]) == code
    return json.loads(capsys.readouterr().out)


def test_it_counts_verifies_and_clears_one_model_or_all(place, model, tmp_path, capsys):
    store, settings, _ = place
    for name in "abc":
        reused(model(name), settings)
    stats = report(capsys, "stats", store)
    assert (stats["pages"], stats["bytes"], len(stats["models"])) == (30, 30 * 4096, 3)
    chosen = ["--model", str(tmp_path / "config.json"), "--name", "b"]
    assert report(capsys, "clear", store, *chosen)["pages"] == 10
    assert [reused(model(name), settings) for name in "abc"] == [160, 0, 160]

    assert report(capsys, "clear", store, "--model", stats["models"][0]["id"][:8])["pages"] == 10
    assert main(["cache", "clear", store]) == 0
    assert "Removed 20 pages, 80 KiB" in capsys.readouterr().out
    assert report(capsys, "stats", store) == {"models": [], "pages": 0, "bytes": 0}


def test_verify_finds_and_removes_a_damaged_page(place, model, capsys):
    store, settings, damage = place
    reused(model("a"), settings)
    damage()
    assert report(capsys, "verify", store, code=1)["damaged"] == 1
    again = report(capsys, "verify", store)
    assert (again["pages"], again["damaged"]) == (9, 0)


def test_erasing_leaves_only_the_other_models_bytes(model, tmp_path, capsys):
    settings = {"disk_path": tmp_path / "disk", "disk_size": "4MiB"}
    pages, store = tmp_path / "disk" / "kvflow.pages", str(tmp_path / "disk")
    reused(model("a"), settings)
    first = report(capsys, "stats", store)["models"][0]["id"]
    reused(model("b"), settings)
    assert report(capsys, "clear", store, "--model", first, "--erase")["erased_bytes"] == 40960
    assert not any(pages.read_bytes()[4096:45056])
    assert reused(model("b"), settings) == 160
    report(capsys, "clear", store)
    assert any(pages.read_bytes()[4096:])
    report(capsys, "clear", store, "--erase")
    assert not any(pages.read_bytes()[4096:] + (pages.parent / "kvflow.index").read_bytes()[4096:])


async def test_a_running_manager_shares_its_figures_and_hears_of_a_clear(place, model, capsys):
    store, settings, _ = place
    async with manager_of(model("a"), settings) as manager:
        await FakeEngine(manager).serve(PROMPT)
        await manager.settle()
        assert (await asyncio.to_thread(report, capsys, "stats", store))["pages"] == 10
        code = await asyncio.to_thread(main, ["cache", "clear", store])
        if "disk_path" in settings:
            assert (code, "in use" in capsys.readouterr().err) == (2, True)
        else:
            assert (code, await manager.probe(PROMPT)) == (0, 0)


def test_bad_input_is_explained(tmp_path, capsys):
    with servers.server(password="hunter2") as server:
        for arguments, message in [
            (["stats", str(tmp_path)], "is no disk tier"),
            (["stats", f"file://{tmp_path}/mistyped"], "is no shared folder"),
            (["stats", "valkey:/:hunter2@x"], "is no disk tier"),
            (["stats", "~no such user/kv"], "is no disk tier"),
            (["stats", "ftp://hunter2@x"], "must start with"),
            (["clear", server.url, "--erase"], "is for a disk tier"),
            (["clear", server.url, "--model", "abcd"], "no model with the id"),
            (["stats", server.url.replace("hunter2", "hunter3")], "password"),
            (["verify", server.url], "is down"),
        ]:
            if message == "is down":
                server.kill()
            assert main(["cache", *arguments]) == 2
            error = capsys.readouterr().err
            assert (message in error, "hunter" in error) == (True, False), error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options",
    [["--name", "a"], ["--revision", "1"], ["--tokens-per-block", "16"], ["--model", ""]],
)
def test_half_a_choice_of_model_clears_nothing(options, model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reused(model("a"), {"disk_path": "disk", "disk_size": "4MiB"})
    assert main(["cache", "clear", "disk", *options]) == 2
    assert "--model" in capsys.readouterr().err
    assert report(capsys, "stats", "disk")["pages"] == 10


def test_a_disk_tier_that_is_named_as_a_shared_folder_is_left_as_it_was(model, tmp_path, capsys):
    settings = {"disk_path": tmp_path / "disk", "disk_size": "4MiB"}
    reused(model("a"), settings)
    assert main(["cache", "stats", f"file://{tmp_path}/disk"]) == 2
    assert "leave out file://" in capsys.readouterr().err
    assert reused(model("a"), settings) == 160


def test_pages_whose_sizes_the_server_will_not_tell_are_not_removed(model, capsys):
    with servers.server() as server:
        reused(model("a"), {"remote_url": server.url})
        server.call("ACL", "SETUSER", "default", "-getrange")
        assert main(["cache", "verify", server.url]) == 2
        assert "GETRANGE" in capsys.readouterr().err
        assert server.call("DBSIZE") == 10


@pytest.mark.parametrize(
    ("pattern", "start", "cut", "damaged"),
    [
        ("kvflow.pages", 4 * 4096, True, 7),
        ("kvflow.index", 4100, False, 1),
        ("kvflow-1/packs/*/*", 100, True, 10),
        ("kvflow-1/packs/*/*", 10 * 4104, False, 10),
    ],
)
def test_verify_counts_damage_that_no_read_meets(
    pattern, start, cut, damaged, model, tmp_path, capsys
):
    folder = tmp_path / "store"
    if "packs" in pattern:
        pytest.importorskip("obstore")
        reused(model("a"), {"remote_url": (store := f"file://{folder}")})
    else:
        reused(model("a"), {"disk_path": (store := str(folder)), "disk_size": "4MiB"})
    (path,) = folder.glob(pattern)
    with path.open("r+b") as file:
        file.seek(start)
        file.truncate() if cut else file.write(b"damage")
    assert report(capsys, "verify", store, code=1)["damaged"] == damaged
    assert report(capsys, "verify", store)["pages"] == 10 - damaged


async def test_a_model_that_the_server_has_lost_is_cleared_by_its_whole_id(model, capsys):
    with servers.server() as server:
        async with manager_of(model("a"), {"remote_url": server.url}) as manager:
            await FakeEngine(manager).serve(PROMPT)
            await manager.settle()
            (row,) = (await asyncio.to_thread(report, capsys, "stats", server.url))["models"]
            server.call("FLUSHALL")
            await asyncio.to_thread(report, capsys, "clear", server.url, "--model", row["id"])
            assert await manager.probe(PROMPT) == 0
