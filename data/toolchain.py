"""Whether this machine can compile C. Triton does so the first time that it runs, and torch.compile and vLLM use it."""

import os
import shutil
import sysconfig
from pathlib import Path


def has_c_compiler() -> bool:
    """Looks where Triton looks, for a compiler and for Python's headers."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return any(map(shutil.which, compilers)) and Path(sysconfig.get_path("include"), "Python.h").is_file()
