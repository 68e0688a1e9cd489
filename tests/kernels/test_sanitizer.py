"""The kernels' tests pass under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys

import pytest

from sparktrain.kernels.build import Target, compile_library
from tests.conftest import ROOT

pytestmark = [
    pytest.mark.soak,
    pytest.mark.timeout(600),
    pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's runtime"),
]
COMPILER = ["gcc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
OVERRUN = """
import ctypes, os, numpy as np
from sparktrain.kernels.library import Library
values, encoded = np.ones(9, "float32"), np.empty(8, "uint16")
addresses = (ctypes.c_void_p(x.ctypes.data) for x in (values, encoded))
Library(os.environ["KERNELS_UNDER_TEST"]).function("to_bfloat1632")(*addresses, ctypes.c_int64(9))
"""


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """Runs Python with the sanitizers' build as the library under test."""
    path = tmp_path_factory.mktemp("sanitized") / "kernels.so"
    compile_library(ROOT / "sparktrain" / "kernels", path, Target.here(), COMPILER)
    runtimes = (
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True, timeout=60).strip()
        for name in ("libasan.so", "libstdc++.so")  # it must find the second as it starts
    )
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little when it ends
        "KERNELS_UNDER_TEST": str(path),
    }
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=500,
    )


def test_no_kernel_strays(sanitized):
    files = (f"tests/kernels/test_{name}.py" for name in ("twins", "calls", "mailbox"))
    done = sanitized("-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", *files)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_one_that_did_would_be_found(sanitized):
    assert "heap-buffer-overflow" in sanitized("-c", OVERRUN).stderr
