"""Reports of made-up GPUs, and stand-ins for nvidia-smi and dmesg that print them."""

import os
from typing import NamedTuple

from tests.support.harness import ROOT

CAPTURES = os.environ.get("NCCL_DOCTOR_CAPTURES", ROOT.parent / "shared" / "captures")


class Gpu(NamedTuple):
    """Its UUID and its PCI address are those of the GPU lab's device with this number."""

    number: int
    ecc: int = 0
    action: str = "None"
    lost: bool = False
    pid: int = 0
    address: str = ""
    is_hot: bool = False

    @property
    def uuid(self):
        return f"GPU-00000000-0000-0000-0000-{self.number + 1:012x}"

    @property
    def bus(self):
        return self.address or f"0000:{self.number + 1:02x}:00"


def xid(gpu, number, text="Ch 00000008", pid=9):
    return f"NVRM: Xid (PCI:{gpu.bus}): {number}, pid={pid}, name=python, {text}\n"


def as_xml(gpus, taken="Mon Mar  2 10:20:00 2026"):
    def section(gpu):
        uuid, action, ecc = ("GPU is lost",) * 3 if gpu.lost else (gpu.uuid, gpu.action, gpu.ecc)
        return (
            f'\t<gpu id="0000{gpu.bus.upper()}.0">\n\t\t<product_name>NVIDIA H100</product_name>\n'
            f"\t\t<uuid>{uuid}</uuid>\n\t\t<gpu_recovery_action>{action}</gpu_recovery_action>\n"
            f"\t\t<ecc_errors>\n\t\t\t<volatile>\n\t\t\t\t<dram_uncorrectable>{ecc}</dram_uncorrectable>\n"
            "\t\t\t</volatile>\n\t\t\t<aggregate>\n\t\t\t\t<dram_uncorrectable>12</dram_uncorrectable>\n"
            "\t\t\t</aggregate>\n\t\t</ecc_errors>\n"
            "\t\t<clocks_event_reasons>\n\t\t\t<clocks_event_reason_hw_thermal_slowdown>"
            f"{'Not ' * (not gpu.is_hot)}Active</clocks_event_reason_hw_thermal_slowdown>\n"
            "\t\t</clocks_event_reasons>\n"
            f"\t\t<processes>{f'<process_info><pid>{gpu.pid}</pid></process_info>' * bool(gpu.pid)}</processes>\n"
            "\t</gpu>\n"
        )

    body = "".join(map(section, gpus))
    return f'<?xml version="1.0" ?>\n<nvidia_smi_log>\n\t<timestamp>{taken}</timestamp>\n{body}</nvidia_smi_log>\n'


def as_text(gpus, taken="Mon Mar  2 10:20:00 2026"):
    def field(depth, name, value):
        return f"{'    ' * depth + name:<42}: {value}\n"

    def section(gpu):
        return (
            f"GPU 0000{gpu.bus.upper()}.0\n{field(1, 'Product Name', 'NVIDIA H100')}{field(1, 'GPU UUID', gpu.uuid)}"
            f"{field(1, 'GPU Recovery Action', gpu.action)}    ECC Errors\n"
            f"        Volatile\n{field(3, 'DRAM Uncorrectable', gpu.ecc)}"
            f"        Aggregate\n{field(3, 'DRAM Uncorrectable', 12)}\n"
        )

    head = f"\n==============NVSMI LOG==============\n\n{field(0, 'Timestamp', taken)}\n"
    return head + "".join(map(section, gpus))


class StandIns:
    """Puts nvidia-smi and dmesg on PATH. They print `now/`, which a job replaces with `later/` by running `BREAK`."""

    BREAK = "exec(open(os.environ['BREAK_THE_NODE']).read())"

    def __init__(self, directory, gpus, kernel=""):
        self.dir = directory / "node"
        (self.dir / "bin").mkdir(parents=True)
        for name, test in (("nvidia-smi", '[ "$1" = -q ] || exit 0'), ("dmesg", "")):
            program = self.dir / "bin" / name
            program.write_text(
                f"#!/bin/sh\ncd {self.dir}\n{test}\necho {name} >> asked\n"
                f"[ -e now/{name} ] || exec sleep 1000\ncat now/{name}\ntouch {name}.read\n"
            )
            program.chmod(0o755)
        (self.dir / "break.py").write_text(
            f"import pathlib\nnode = pathlib.Path({str(self.dir)!r})\n"
            "while len(list(node.glob('*.read'))) < 2:\n    time.sleep(0.05)\n"
            "(node / 'next').symlink_to('later')\n(node / 'next').rename(node / 'now')\n"
        )
        self._write("first", gpus, kernel)
        (self.dir / "now").symlink_to("first")
        self.env = {"PATH": f"{self.dir}/bin:{os.environ['PATH']}", "BREAK_THE_NODE": str(self.dir / "break.py")}

    def later(self, gpus, kernel=""):
        """With None for `gpus`, nvidia-smi will never answer."""
        self._write("later", gpus, kernel)
        return self

    def times_asked(self, name):
        return (self.dir / "asked").read_text().split().count(name)

    def _write(self, state, gpus, kernel):
        (self.dir / state).mkdir()
        (self.dir / state / "dmesg").write_text(kernel)
        if gpus is not None:
            (self.dir / state / "nvidia-smi").write_text(as_xml(gpus))
