import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tensorrelay_workers.backends.cpu.compiler import CCompiler
from tensorrelay_workers.backends.cuda.compiler import Nvrtc
from tensorrelay_workers.cache.key import cache_key
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol import canonical
from tests.support.cuda.rig import real_cupy

SOURCE = KernelSource("f", canonical.pack({"a": 1, "b": 2}), "int f(void) { return 1; }", ("-DX=1",))
COMPILER = {"version": "cc 1", "target": "x86_64_v3", "options": ("-O3",), "included": lambda source: b""}

BUILT_IN_KEYS = """
from tensorrelay_workers.cache import key
from tensorrelay_workers.loading import catalogue, warm
for target in "x86_64_v3", "sm_90":
    compiler, sources = warm.plan(target, catalogue.FAMILIES, ["int64"])
    print(*(key.cache_key(source, compiler) for source in sources))
"""


@pytest.fixture(params=["c", "nvrtc"])
def compiler(request):
    return CCompiler() if request.param == "c" else Nvrtc(real_cupy(), "sm_90")


def key(source=SOURCE, **compiler):
    return cache_key(source, SimpleNamespace(**COMPILER | compiler))


@pytest.mark.slow
def test_keys_are_the_same_in_any_process_folder_and_hash_seed(tmp_path):
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", BUILT_IN_KEYS], cwd=folder, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed, folder in (("1", "/"), ("2", tmp_path))
    )
    assert first == second
    assert len(set(first.split())) == len(first.split()) > 100


def test_the_order_of_a_map_does_not_change_a_key():
    assert key(SOURCE._replace(args=canonical.pack({"b": 2, "a": 1}))) == key()


def test_whatever_changes_the_code_changes_the_key():
    keys = [
        key(),
        key(SOURCE._replace(text=SOURCE.text.replace("1", "2"))),
        key(SOURCE._replace(name="g")),
        key(SOURCE._replace(args=canonical.pack({"a": 1, "b": 3}))),
        key(SOURCE._replace(options=("-DX=2",))),
        key(SOURCE._replace(options=("-DX=1", "-UX"))),
        key(SOURCE._replace(options=("-UX", "-DX=1"))),
        key(options=("-O2",)),
        key(version="cc 2"),
        key(target="x86_64_v2"),
        key(included=lambda source: b"header"),
    ]
    assert len(set(keys)) == len(keys)


def test_nvrtcs_version_has_its_patch_release():
    assert Nvrtc(real_cupy(), "sm_90").version.count(".") == 2


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('#include "{}/outer.h"', ()),
        ('  # /* a\n b */ inc\\\nlude "{}/outer.h"', ()),
        ("#include <outer.h>", ("-I{}",)),
        ("#include <outer.h>", ("-I", "{}")),
        ("", ("-include", "{}/outer.h")),
    ],
)
def test_a_file_included_at_any_depth_is_part_of_the_key(compiler, tmp_path, text, options):
    (tmp_path / "outer.h").write_text('#pragma once\n#include "outer.h"\n#include "inner.h"\n')
    text = text.format(tmp_path) + "\nconst int x = X;"
    source = KernelSource("f", b"", text, tuple(each.format(tmp_path) for each in options))
    keys = []
    for value in 1, 2, 1:
        (tmp_path / "inner.h").write_text(f"#define X {value}\n")
        keys.append(cache_key(source, compiler))
    assert None not in keys
    assert keys[0] == keys[2] != keys[1]


def test_a_header_named_by_a_macro_is_followed_or_not_cached(compiler, tmp_path):
    source = KernelSource("f", b"", f'#define H "{tmp_path}/h.h"\n#include H\n')
    keys = set()
    for value in 1, 2:
        (tmp_path / "h.h").write_text(f"const int x = {value};")
        keys.add(cache_key(source, compiler))
    assert keys == {None} or len(keys) == 2


@pytest.mark.parametrize(
    "change",
    [{"text": r'asm(".incbin \"t\"");'}, {"options": ("/lib/t.o",)}, {"options": ("-march=native",)}],
)
def test_what_no_key_can_cover_has_none(compiler, change):
    assert cache_key(SOURCE._replace(**change), compiler) is None
