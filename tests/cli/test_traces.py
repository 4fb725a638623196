import gzip
import json
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from kvflow.cli.replay.trace_rows import MAX_LINE_CHARACTERS
from kvflow.cli.replay.traces import read_trace
from kvflow.errors import ConfigError

TRACES = Path(__file__).parents[3] / "shared/data/traces"
ROWS = [
    {"timestamp": 500, "input_length": 1100, "output_length": 7, "hash_ids": [0, 1, 2]},
    {"timestamp": 2000, "input_length": 600, "output_length": 0, "hash_ids": [0, 3]},
]
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
TABLE = HEADER + "2023-11-16 23:59:59.0000000,1100,7\n2023-11-17 00:00:00.5000000,600,0\n"


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


LINES = lines(ROWS)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_trace(path))

    return read


@pytest.mark.parametrize("clean", [LINES, TABLE], ids=["mooncake", "azure"])
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        str.upper,
        str.strip,
        lambda text: f"```\n{text}```",
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n \n# note\n"),
        lambda text: f"Requêtes, by timestamp\n\n{text}".encode("cp1252"),
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(read, clean, save):
    requests = read(save(clean))
    found = [(one.arrival, one.input_length, one.output_length) for one in requests]
    assert found == [(0, 1100, 7), (1.5, 600, 0)]
    assert requests == read(clean)


@pytest.mark.parametrize(
    ("clean", "other"),
    [
        (LINES, json.dumps(ROWS)),
        (LINES, json.dumps(ROWS, indent=2)),
        (LINES, lines({key: str(value) for key, value in row.items()} for row in ROWS)),
        (LINES, "timestamp;input_length;output_length;hash_ids\n0;1100;7;0 1 2\n1500;600;0;0 3"),
        (TABLE, TABLE.replace(",", ";").replace(".", ",").replace("1100", "1.100") + ";;\n"),
        (TABLE, TABLE.replace(",", "\t").replace("1100", "1 100")),
        (TABLE, TABLE.replace("1100", '"1,100"').replace("600", "600.0") + HEADER),
        (TABLE, "\n".join(",".join(["x", *row.split(",")[::-1]]) for row in TABLE.splitlines())),
    ],
    ids=range(8),
)
def test_other_layouts_give_the_same_requests(read, clean, other):
    assert read(other) == read(clean)


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y/%m/%d %H:%M:%S.%f +01:00",
        "%m/%d/%Y %I:%M:%S.%f %p",
        "%d.%m.%Y %H:%M:%S,%f",
        "%a, %d %b %Y %H:%M:%S.%f GMT",
        "%B %dth, %Y at %H:%M:%S.%f",
        "%m/%d/%y %H:%M:%S.%f",
    ],
)
def test_date_spellings(read, form):
    times = [datetime(2023, 11, 16, 23, 59, 59), datetime(2023, 11, 17, 0, 0, 0, 500_000)]
    text = HEADER + "".join(f'"{time:{form}}",5,5\n' for time in times)
    assert [one.arrival for one in read(text)] == [0, 1.5]


def test_an_ambiguous_date_is_refused_once_it_matters(read):
    one_day = HEADER + "01/02/2024 10:00,5,5\n01/02/2024 11:00,5,5\n"
    assert read(one_day)[1].arrival == 3600
    with pytest.raises(ConfigError, match=r"line 4: .*ambiguous: day first or month first"):
        read(one_day + "02/02/2024 11:00,5,5\n")


def test_prompts_share_exactly_what_their_ids_say(read):
    ids = [0, 1, 2**30, 2**30 - 1, 2**64, 2**64 + 1, -1, "abc", 1, 2**64, "abc"]
    rows = [ROWS[0] | {"input_length": 512, "hash_ids": [one]} for one in ids]
    rows += [ROWS[0] | {"input_length": 512, "hash_ids": none} for none in (None, [])]
    names = [*ids, object(), object()]
    prompts = [one.prompt() for one in read(lines(rows))]
    for name, prompt in zip(names, prompts, strict=True):
        assert (prompt.dtype, prompt.shape) == (np.int32, (512,))
        assert prompt.min() >= 0
        for other_name, other in zip(names, prompts, strict=True):
            assert np.all((prompt == other) == (name == other_name))


def test_a_long_file_is_streamed_and_reports_progress(tmp_path):
    path = tmp_path / "long.json"
    rows = [ROWS[0] | {"timestamp": ms} for ms in range(5000)]
    for text in (lines(rows), json.dumps(rows), json.dumps(rows, indent=1)):
        path.write_text(text + "oops")
        trace = read_trace(path)
        requests = [next(trace) for _ in rows]
        assert [one.arrival for one in requests] == [ms / 1000 for ms in range(5000)]
        assert 0 < requests[0].fraction_read < 0.5 < requests[-1].fraction_read == 1
        with pytest.raises(ConfigError, match=f"line {len((text + 'x').splitlines())}: .*oops"):
            next(trace)


def shared(first, second):
    """The tokens with which two requests' prompts both begin."""
    length = min(first.input_length, second.input_length)
    return int(np.append(first.prompt()[:length] != second.prompt()[:length], True).argmax())


def test_burstgpt_counts_seconds_and_skips_failures(read):
    text = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    text += "5,ChatGPT,90,9,99,API log\n6,GPT-4,0,0,0,API log\n7.5,GPT-4,70,1,71,API log\n"
    first, last = read(text)
    assert (first.arrival, last.arrival, last.input_length, last.output_length) == (0, 2.5, 70, 1)
    assert not shared(first, last)


def test_bailian_counts_seconds_and_has_an_id_for_16_tokens(read):
    row = {"chat_id": 4, "parent_chat_id": -1, "input_length": 40, "output_length": 2}
    rows = [{"timestamp": 1, "hash_ids": [7, 8, 9]}, {"timestamp": 3.5, "hash_ids": [7, 8, 2]}]
    first, last = read(lines(row | one for one in rows))
    assert (last.arrival, shared(first, last)) == (2.5, 32)


def call(time, ids, tail=3):
    return {"t": time, "type": "n", "in": 8 * len(ids) + tail, "out": 2, "hash_ids": ids}


def conversation(*requests, **fields):
    return json.dumps({"block_size": 8, **fields, "requests": requests})


@pytest.mark.parametrize("start", [0, 10], ids=["own clock", "parent's clock"])
def test_a_sub_agent_s_requests_fall_among_its_parent_s(read, start):
    helper = {"t": 10, "type": "subagent", "requests": [call(start, [9]), call(start + 5, [9, 8])]}
    requests = read(conversation(call(0, [1, 2]), helper, call(12, [1, 2, 3])))
    assert [one.arrival for one in requests] == [0, 10, 12, 15]
    assert (shared(requests[0], requests[2]), shared(requests[1], requests[3])) == (16, 8)


@pytest.mark.parametrize(("scope", "across_files"), [("local", 0), ("global", 8)])
def test_users_take_a_folder_s_conversations_in_turn(tmp_path, scope, across_files):
    for name, gap in (("a.json", 10), ("b.JSON", 9999), ("c.json", 20)):
        text = conversation(call(50, [1]), call(50 + gap, [1, 2]), hash_id_scope=scope)
        (tmp_path / name).write_text(text)
    (tmp_path / "README.md").write_text("Not a conversation.")
    requests = list(read_trace(tmp_path, users=2))
    assert [one.arrival for one in requests] == [0, 0, 10, 10, 30, 300]
    assert (shared(requests[0], requests[2]), shared(*requests[:2])) == (8, across_files)
    assert [one.arrival for one in read_trace(tmp_path, users=1)] == [0, 10, 10, 310, 310, 330]


def test_users_need_conversations(tmp_path):
    with pytest.raises(ConfigError, match=r"no \.json file"):
        list(read_trace(tmp_path))
    (tmp_path / "trace.jsonl").write_text(LINES)
    with pytest.raises(ConfigError, match="--users is for agent conversations"):
        list(read_trace(tmp_path / "trace.jsonl", users=2))
    with pytest.raises(ConfigError, match=r"trace\.jsonl, line 1: .*Mooncake's form"):
        list(read_trace(tmp_path))


def second(**change):
    return lines([ROWS[0], ROWS[1] | change])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no requests"),
        (HEADER, "no requests"),
        ("a,b\n1,2\n", "not a trace"),
        (LINES[:-9], "line 2: not valid JSON"),
        (LINES[5:], "line 1: not valid JSON"),
        (json.dumps(ROWS)[:-1], "cut off"),
        (gzip.compress(LINES.encode())[:-9], "gzip"),
        (b"PK\x03\x04", "not a trace: it begins 'PK.*Save a spreadsheet.*unpack a zip"),
        ("version https://git-lfs.github.com/spec/v1\nsize 9\n", "begins 'version.*git lfs pull"),
        (second(input_length=None), "line 2: input_length .* is missing"),
        (second(input_length=10**12), "line 2: input_length must be"),
        (second(output_length=-1), "line 2: output_length must be"),
        (second(output_length=1.5), "line 2: output_length must be"),
        (second(timestamp=float("nan")), "line 2: timestamp must be a number"),
        (second(timestamp=0), "line 2: .*back in time"),
        (second(hash_ids=list(range(38))), "line 2: 600 tokens need 2 hash_ids"),
        (second(hash_ids="0 1.23457E+18"), "line 2: .*was rounded"),
        (second(hash_ids=[0, None]), "line 2: hash_ids must be"),
        (TABLE.replace("1100", "1,100"), "line 2: 4 cells"),
        (TABLE.replace("1100", "1.000"), "line 2: .*ambiguous"),
        (TABLE.replace("-17", "-31"), "line 3: .*not a date"),
        (TABLE.replace("5000000", "5Z"), "line 3: .*time zone"),
        (TABLE.replace("Generated", "Other"), "line 1: output_length"),
        (HEADER + "45246.76,5,5\n", "line 2: the unit .* is ambiguous"),
        (HEADER + "9" * (MAX_LINE_CHARACTERS + 1), "line 2: .*longer than"),
        ('{"a": "' + "9" * MAX_LINE_CHARACTERS, "line 1: .*longer than"),
        ('{"a": ' + "[" * 100_000, "line 1: .*nested"),
        (conversation(), "no requests"),
        (conversation({"t": 0, "out": 1}), "'in' is missing"),
        (conversation(call("soon", [1])), "t must be a number"),
        (conversation(call(0, [1]), block_size=0), "block_size must be"),
        (conversation(call(float("nan"), [1])), "t must be a number"),
        (TABLE + "#DIV/0!,5,5\n", "line .*#DIV/0!"),
        ('{\n"requests": [\n{"t": 0,\n"in" 5}]}', "line 4: not valid JSON"),
        (conversation(7), "must be an object"),
        (LINES + conversation(call(0, [1])), "line 3: .*unlike the first"),
    ],
    ids=range(36),
)
def test_a_bad_trace_gives_the_file_line_and_cause(read, content, cause):
    with pytest.raises(ConfigError, match=rf"trace\.txt.*{cause}"):
        read(content)


@pytest.mark.skipif(not TRACES.is_dir(), reason="the published traces are not here")
@pytest.mark.parametrize(
    ("name", "count", "tokens"),
    [
        ("mooncake-conversation.jsonl", 12_031, 144_793_823),
        ("azure-code-2023.csv", 8819, 18_059_974),
        ("agent-conversation.json", 7, 271_839),
        ("burstgpt-form.csv", 2, 1300),
        ("bailian-form.jsonl", 2, 1300),
    ],
)
def test_published_traces(name, count, tokens):
    lengths = [len(one.prompt()) for one in read_trace(TRACES / name)]
    assert (len(lengths), sum(lengths)) == (count, tokens)
