"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kernels/baton_kernels/cpu/csrc")
NANOBIND = Path(nanobind.source_dir()).parent

# No flag names an instruction set: see csrc/simd/prelude.h.
FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-ffp-contract=off",  # only the source says where to fuse, so every tile shape rounds alike
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fno-wrapv",
    "-fvisibility=hidden",
    "-pthread",
]


class ParallelBuild(build_ext):
    """setuptools compiles the files of one extension in turn; this uses several cores."""

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                return list(pool.map(lambda path: compile_files([path], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extensions()


setup(
    cmdclass={"build_ext": ParallelBuild},
    ext_modules=[
        Extension(
            "baton_kernels.cpu._native",
            sources=sorted(map(str, SOURCES.rglob("*.cpp"))),
            depends=sorted(map(str, SOURCES.rglob("*.h"))),
            include_dirs=[
                str(SOURCES),
                *(str(NANOBIND / folder) for folder in ("include", "src", "ext/robin_map/include")),
            ],
            define_macros=[("NDEBUG", None), ("NB_COMPACT_ASSERTIONS", None)],
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            optional=True,  # without a compiler, the PyTorch references run
        )
    ],
)
