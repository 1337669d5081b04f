"""Print the registers and the hot loop's instructions of the commonest kernels. It needs no GPU.

It needs the nvrtc extra, and cuobjdump and nvdisasm from the CUDA toolkit or from conda-forge.
"""

import argparse
import re
import subprocess
import tempfile
from typing import NamedTuple

import nvrtc
from gpu_support import up
from support import features, matrix

import fusedmm as fm

A, A64 = (matrix([60] * 4, 4, dtype) for dtype in ("f4", "f8"))
CALLS = {
    "spmm, width 128": lambda: fm.spmm(A, up(features(4, 128))),
    "spmm, width 32": lambda: fm.spmm(A, up(features(4, 32))),
    "spmm max, width 128": lambda: fm.spmm(A, up(features(4, 128)), reduce="max"),
    "spmv, float64": lambda: fm.spmv(A64, up(features(4, dtype="f8"))),
    "sigmoid, width 128": lambda: fm.fusedmm(A, *2 * [up(features(4, 128))], "sigmoid"),
    "attention, 8 heads of 16": lambda: fm.attention(A, *3 * [up(features(4, 8, 16))]),
}
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?) ;")
_INTEGER = re.compile(r"(@\S+ )?U?(IMAD|IADD|ISETP|LEA|SHF|LOP|VIADD|VIMNMX|IMNMX)")


class Loop(NamedTuple):
    instructions: list[str]

    def count(self, name):
        return sum(name in each for each in self.instructions)

    @property
    def loads_in_flight(self):
        """The most loads of features that are issued with no arithmetic on any between."""
        kinds = "".join(
            "L" if re.search(r"LDG\S*\.(64|128)", each) else "|"
            for each in self.instructions
            if re.search(r"LDG\S*\.(64|128)|SHFL|BRA|[FD](FMA|MUL|ADD)", each)
        )
        return max(map(len, kinds.split("|")))


def source_of(name):
    with nvrtc.launched_sources() as sources:
        CALLS[name]()
    (source,) = sources
    return source


def registers_in(log):
    return int(re.search(r"for walk\b.*?Used (\d+) registers", log, re.DOTALL)[1])


def spilled_in(log):
    return int(re.search(r"for walk\b.*?(\d+) bytes spill stores", log, re.DOTALL)[1])


def hot_loop(machine_code):
    """Return the first of the innermost loops with the most loads, which is that over the edges."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(machine_code)
        file.flush()
        command = ["cuobjdump", "--dump-sass", "--function", "walk", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = {int(address, 16): text for address, text in _INSTRUCTION.findall(listing)}
    end = max(address for address, text in code.items() if "EXIT" in text)  # slow paths follow
    jumps = {a: re.search(r"BRA.* 0x(\w+)", text) for a, text in code.items() if a < end}
    spans = [(int(to[1], 16), at) for at, to in jumps.items() if to and int(to[1], 16) < at]
    inner = [s for s in spans if not any(s[0] <= o[0] and o[1] <= s[1] for o in spans if o != s)]
    loops = (Loop([code[a] for a in code if first <= a <= last]) for first, last in inner)
    return max(loops, key=lambda loop: loop.count("LDG"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="sm_90")
    parser.add_argument("--list", choices=CALLS, help="print this kernel's loop too")
    options = parser.parse_args()
    print(f"{'':26}registers  spilled  instructions  integer  loads  in flight  branches")
    for name in CALLS:
        log, machine_code = nvrtc.compiled(source_of(name), options.architecture)
        loop = hot_loop(machine_code)
        integers = sum(bool(_INTEGER.match(each)) for each in loop.instructions)
        print(
            f"{name:26}{registers_in(log):9}{spilled_in(log):9}{len(loop.instructions):14}{integers:9}"
            f"{loop.count('LDG'):7}{loop.loads_in_flight:11}{loop.count('BRA'):10}"
        )
        if name == options.list:
            print(*loop.instructions, sep="\n")


if __name__ == "__main__":
    main()
