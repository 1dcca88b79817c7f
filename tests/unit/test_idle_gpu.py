"""Whether the source shows that a GPU is idle during a delay. `#S` marks the wait's stack, and `#D` the delay's."""

import pytest

from nccl_doctor.node.agent.timing.idle_gpu import stays_idle
from nccl_doctor.node.source_lines import Sources

IDLE = {
    "later in the loop": "for _ in steps:\n y = model(x)\n y.item() #S\n print(y)\n slow() #D",
    "in the next round": "for _ in range(9):\n slow() #D\n y = model(x)\n y.item() #S\n opt.zero_grad()",
    "in a helper": "def prepare():\n if rank == 1:\n  slow() #D\nwhile True:\n prepare().cuda() #D\n f(x).item() #S",
}
MAYBE_BUSY = {
    "a launch between": "for _ in steps:\n y = model(x)\n slow() #D\n y.item() #S",
    "a launch after the wait": "for _ in steps:\n slow() #D\n y.item() #S\n y = a @ b",
    "a launch in the helper": "def work():\n model(x)\n slow() #D\nwhile True:\n work() #D\n y.item() #S",
    "a launch in the arguments": "for _ in steps:\n slow(model(x)) #D\n y.item() #S",
    "a launch after a helper's wait": "def log():\n y.item() #S\n model(x)\nwhile True:\n log() #S\n slow() #D",
    "no loop": "slow() #D\ny.item() #S",
}


@pytest.mark.parametrize("name", [*IDLE, *MAYBE_BUSY])
def test_the_answer(name, tmp_path):
    file = tmp_path / "train.py"
    file.write_text((IDLE | MAYBE_BUSY)[name])

    def stack(mark):
        lines = [n for n, text in enumerate(file.read_text().splitlines(), 1) if text.endswith(mark)]
        return [
            (str(file), line, function) for line, function in zip(lines[::-1], ["<module>", "helper"], strict=False)
        ]

    assert stays_idle(Sources(), stack("#S"), stack("#D")) == (name in IDLE)
