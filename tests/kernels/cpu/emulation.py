"""Builds the AVX-512 kernels for a processor that may not have AVX-512."""

import ctypes
import hashlib
import os
import re
import subprocess
from pathlib import Path

import pytest

import baton_kernels.cpu

SOURCES = Path(baton_kernels.cpu.__file__).parent / "csrc"
EMULATION = Path(__file__).with_name("avx512_emulation.cpp")
CAPSULE_NAME = b"baton.InstructionSet"  # the capsule keeps a pointer to this


def emulated_avx512(cache):
    """An entry for `INSTRUCTION_SETS`. The library is kept in `cache` until its sources change."""
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-ftree-vectorize", "-w"]
    command += ["-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden", "-Wno-psabi"]
    if "avx2" in baton_kernels.cpu.INSTRUCTION_SETS:
        command += ["-mavx2", "-mfma", "-mf16c"]  # only to make the emulation quicker
    command += ["-shared", "-fPIC", f"-I{SOURCES}", str(EMULATION)]
    command += [str(SOURCES / name) for name in ("tensor.cpp", "top.cpp")]

    digest = hashlib.sha256(" ".join(command).encode())
    for path in [EMULATION, *sorted(SOURCES.rglob("*.h")), *sorted(SOURCES.glob("*.cpp"))]:
        digest.update(path.read_bytes())
    library = cache / f"{digest.hexdigest()[:16]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        build = subprocess.run([*command, "-o", partial], capture_output=True, text=True)
        if re.search(r"simde/\S+.*(No such file|not found)", build.stderr):
            pytest.skip("SIMDe (libsimde-dev) is not installed")
        assert build.returncode == 0, build.stderr
        partial.replace(library)

    instruction_set = ctypes.CDLL(library).instruction_set
    instruction_set.restype = ctypes.c_void_p
    new_capsule = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )(("PyCapsule_New", ctypes.pythonapi))
    return new_capsule(instruction_set(), CAPSULE_NAME, None)
