"""examples/tensor_parallel.py, in processes of its own, on a tiny random model."""

import subprocess
import sys
from pathlib import Path

from tiny_models import tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"
PROGRAM = """
import os, signal, sys
import tensor_parallel as example
from kvflow.placement import ON_HOST, Placements

class Bytes:
    def __call__(self, text):
        return {"input_ids": list(text.encode())}
    decode = staticmethod(str)

example.AutoTokenizer.from_pretrained = lambda _: Bytes()
places, move = set(), Placements.move
Placements.move = lambda table, request, place: (places.add(place), move(table, request, place))
example.main(["--model", sys.argv[1], "--check"])
assert ON_HOST in places  # A preempted request has really left the device.

def attend_until_signalled(*arguments, real=example.attend, calls=[], **options):
    calls.append(None)
    if len(calls) == 20 and example.dist.get_rank() == 1:
        os.kill(os.getpid(), number)
    return real(*arguments, **options)

example.attend = attend_until_signalled
for number, example.PATIENCE in ((signal.SIGKILL, 60), (signal.SIGSTOP, 1)):
    try:
        example.main(["--model", sys.argv[1]])
    except SystemExit as end:
        print(end)
"""


def test_it_gives_generates_tokens_and_a_lost_worker_is_a_typed_error(tmp_path):
    options = {"num_hidden_layers": 2, "vocab_size": 128, "max_position_embeddings": 512}
    tiny_model("llama", **options).save_pretrained(tmp_path)
    command = [sys.executable, "-B", "-c", PROGRAM, tmp_path]
    ran = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True, check=False)
    assert "check passed: all 5 replies" in ran.stdout, ran.stdout + ran.stderr
    assert "is lost: its process has ended" in ran.stdout, ran.stdout + ran.stderr
    assert "is lost: it has not answered in 1 s" in ran.stdout
