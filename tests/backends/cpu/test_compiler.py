import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import dunnock
from dunnock.backends.cpu.jit import code_cache, compiler
from dunnock.backends.cpu.jit.isa import ISAS, choose
from dunnock.backends.cpu.jit.trace import F32, I8, I16, I32, Address, Out, Value, constant
from dunnock.backends.cpu.kernels.adapters import Expand, MapRowsAndWords, Shrink
from dunnock.backends.cpu.kernels.attention import Attend, MergeSpans, Partials
from dunnock.backends.cpu.kernels.dispatch import Replay, WorkerLoop
from dunnock.backends.cpu.kernels.experts import ChooseExperts, SortChoices
from dunnock.backends.cpu.kernels.heads import StoreHeads
from dunnock.backends.cpu.kernels.layouts import Int16
from dunnock.backends.cpu.kernels.matmul import Matmul, microkernel_for
from dunnock.backends.cpu.kernels.recurrent import CausalConv, LinearAttention
from dunnock.backends.cpu.kernels.rows import Embed, MapRows
from dunnock.backends.cpu.memory import head_cache
from dunnock.backends.cpu.plan import Launch, Plan
from dunnock.backends.cpu.weights import LAYOUTS
from dunnock.errors import UnsupportedModel
from tests.tiny import tiny_model

X86 = ["x86_64-unknown-linux-gnu", "x86_64-pc-windows-msvc", "x86_64-apple-darwin"]
ARM = ["aarch64-unknown-linux-gnu", "arm64-apple-darwin"]
TARGETS = [
    (isa, triple)
    for isa in ISAS.values()
    for triple in {"x86_64": X86, "aarch64": ARM, "any": [X86[0], ARM[0]]}[isa.machine]
    if "linux" in triple or isa.name in ("avx2", "neon", "neon-i8mm")
]
OWN_INSTRUCTIONS = {
    "avx512-bf16": [r"vpdpbusd.*zmm", r"vdpbf16ps.*zmm"],
    "avx512": [r"vpdpbusd.*zmm", r"vpdpwssd.*zmm", r"vpshufb.*zmm"],
    "avx512-bw": [r"vpmaddubsw.*zmm", r"vpmaddwd.*zmm", r"vpshufb.*zmm"],
    "avx2-vnni": [r"\{vex\}\s+vpdpbusd.*ymm"],
    "avx2": [r"vpmaddubsw.*ymm", r"vpmaddwd.*ymm"],
    "neon-i8mm": [r"smmla", r"sdot"],
    "neon": [r"sdot", r"tbl", r"fmla"],
    "generic": [],
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["avx512", "avx2-vnni"])
def test_a_dot_product_of_words_stays_one_instruction(name):
    isa = ISAS[name]
    machine = compiler.target_machine(isa, X86[0])
    kernel = Matmul(microkernel_for(isa, Int16, exact=False), Int16)
    assembly = machine.emit_assembly(compiler.optimized(kernel, machine))
    assert assembly.count("vpdpwssd") > 10 * assembly.count("vpmaddwd")


@pytest.mark.heavy
@pytest.mark.parametrize(("isa", "triple"), TARGETS, ids=lambda x: getattr(x, "name", x))
def test_every_target_gets_its_own_instructions_and_calls_no_library(isa, triple):
    kernels = [
        Replay(isa),
        WorkerLoop(isa),
        CausalConv(isa, 4, "silu"),
        LinearAttention(isa, 128, 128, True, False, True),
        ChooseExperts(isa, 256, 8, "softmax", True, 0.0, 1.0),
        SortChoices(isa, 256, 8, 144),
        Embed(LAYOUTS["IQ3_S"], 32, 2),
    ]
    for layout in [Int16, *(LAYOUTS[kind] for kind in ("BF16", "Q8_0", "Q5_1", "IQ4_NL", "Q1_0"))]:
        micro = microkernel_for(isa, layout, exact=False)
        kernels += [Matmul(micro, layout), MapRows(micro, "layer_norm")]
    for cache in (head_cache(isa, *x) for x in ((40, "f16"), (64, "q8_0"), (32, "q4_0"))):
        kernels += [StoreHeads(cache, 16, (False, False, None)), Attend(cache, 2, True, 50.0)]
    kernels += [MergeSpans(Partials(cache)), MapRows(micro, "gelu")]
    kernels += [kind(isa, element) for kind in (Shrink, Expand) for element in (I8, I16, F32)]
    kernels += [MapRowsAndWords(micro, "silu", True)]

    machine = compiler.target_machine(isa, triple)
    code = "".join(machine.emit_assembly(compiler.optimized(k, machine)) for k in kernels)
    for instruction in OWN_INSTRUCTIONS[isa.name]:
        assert re.search(instruction, code), instruction
    assert not re.findall(
        r"\b_*(?:memcpy|memset|sqrtf|fmaf|chkstk)\b|__(?:extend|trunc|gnu_)\w+", code
    )


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("DUNNOCK_ISA", "mmx")
    with pytest.raises(
        UnsupportedModel, match=r"DUNNOCK_ISA is 'mmx', but this CPU runs .*generic"
    ):
        choose()
    monkeypatch.setenv("DUNNOCK_ISA", "Generic")
    assert choose().name == "generic"


def test_a_kernel_from_outside_the_package_is_compiled_again_after_an_edit():
    def result(number):
        @dataclass(frozen=True)
        class Store:
            isa, scratch_size = choose(), 0

            def run(self, item: Value, scratch: Address, *, out: Out) -> None:
                out.store(constant(I32, number))

        out = np.zeros(1, np.int32)
        Plan([Launch("", Store(), {"out": out}, np.ones(1, np.int32))], None).run(1)
        return out[0]

    assert [result(1), result(2)] == [1, 2]


def start(model, cache, afterwards="", **environment):
    program = f"""
from dunnock import ModelConfig
context = ModelConfig().load({str(model)!r}).context().build()
def answer():
    print(ascii(context.inference("Once upon a time", max_tokens=12)), flush=True)
answer()
{afterwards}
"""
    environment = os.environ | environment | {"DUNNOCK_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", program]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def finish(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return output


@pytest.mark.heavy
def test_the_kernel_cache_survives_races_damage_and_being_unwritable(tmp_path):
    model, cache = tiny_model(tmp_path / "model"), tmp_path / "cache"
    first, second = map(finish, [start(model, cache), start(model, cache)])
    assert first == second != ""
    files = {
        path: (path.stat().st_ino, path.read_bytes()) for path in (cache / "kernels").iterdir()
    }

    *sound, cut, flipped, swapped = sorted(files, key=lambda path: path.suffix != ".name")
    cut.write_bytes(files[cut][1][:100])
    flipped.write_bytes(files[flipped][1][:-1] + b"!")
    swapped.write_bytes(files[cut][1])
    assert finish(start(model, cache)) == first
    assert all(path.read_bytes() == code for path, (_, code) in files.items())
    assert all(path.stat().st_ino == files[path][0] for path in sound if not path.suffix)

    assert finish(start(model, cut)) == first  # a file, so that not even root can write under it


@pytest.mark.heavy
def test_the_kernels_that_are_named_are_printed_even_from_a_warm_cache(tmp_path, capfd):
    model, cache = tiny_model(tmp_path), code_cache.folder().parent
    answer = finish(start(model, cache))
    assert "define" not in capfd.readouterr().err
    assert finish(start(model, cache, DUNNOCK_PRINT_KERNELS="maprows, RMS_norm")) == answer
    parts = re.split(r"^; (?=\w+\()", capfd.readouterr().err, flags=re.MULTILINE)[1:]
    assert {"Matmul", "Attend", "MapRows"} < {part.partition("(")[0] for part in parts}
    assert any("rms_norm" in part for part in parts)
    for description, _, code in (part.partition("\n") for part in parts):
        if "rms_norm" in description:
            ir, assembly = code.split("ret void")
            assert re.search(r"llvm.sqrt.*; .*rows.py:\d+", ir) and "sqrt" in assembly
        else:
            assert not code


@pytest.mark.heavy
def test_an_edit_recompiles_just_the_kernels_that_it_changes(tmp_path):
    package = shutil.copytree(Path(dunnock.__file__).parent, tmp_path / "source" / "dunnock")
    model, kernels = tiny_model(tmp_path / "model"), tmp_path / "kernels"

    def compiled_after(name, old, new):
        before = set(kernels.glob("*"))
        text = (package / name).read_text("utf-8")
        assert old in text
        (package / name).write_text(text.replace(old, new), "utf-8")
        answer = finish(start(model, tmp_path, PYTHONPATH=str(package.parent)))
        made = set(kernels.glob("*")) - before
        return answer, {path.name.partition("_")[0] for path in made if not path.suffix}

    answer, everything = compiled_after("errors.py", "Every", "Each")
    assert {"Matmul", "Attend", "Replay"} < everything
    assert compiled_after("backends/cpu/kernels/math.py", "Functions", "Maps") == (answer, set())
    again, changed = compiled_after("core/executor.py", "PAGE_TOKENS = 32", "PAGE_TOKENS = 16")
    assert (again, changed) == (answer, {"Attend", "StoreHeads"})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_computes_with_threads_of_its_own(tmp_path):
    afterwards = """
import os
if os.fork() == 0:
    answer()
    os._exit(0)
assert os.wait()[1] == 0
answer()
"""
    answers = finish(
        start(tiny_model(tmp_path), code_cache.folder().parent, afterwards)
    ).splitlines()
    assert answers == [answers[0]] * 3
