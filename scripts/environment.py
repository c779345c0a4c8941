"""Creates .venv with the newest TFX line that this machine can run. Needs only the standard library."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
UV = TOOLS / "uv" / "bin" / "uv"
UV_REQUIREMENT = "uv==0.14.0"


class Line(NamedTuple):
    version: str
    pythons: tuple[str, ...]


TFX_1_16 = Line("1.16", ("3.10",))
TFX_1_21 = Line("1.21", ("3.13", "3.12", "3.11", "3.10"))


def choose_line(system: str, machine: str, libc: tuple[str, str]) -> Line:
    """Returns the newest line that has wheels for the platform, or exits with the reason."""
    if (system, machine) == ("Darwin", "arm64"):
        return TFX_1_21
    if (system, machine) != ("Linux", "x86_64"):
        sys.exit(
            f"TFX has no wheels for {system} on {machine}. Use Linux on x86-64 "
            "(a container or WSL will do) or Apple silicon."
        )
    name, version = libc
    glibc = tuple(int(part) for part in version.split(".")[:2]) if name == "glibc" else ()
    if glibc < (2, 17):
        found = f"{name} {version}".strip() or "another C library"
        sys.exit(f"TFX needs glibc 2.17 or later, and this machine has {found}. Use Debian or Ubuntu.")
    return TFX_1_21 if glibc >= (2, 39) else TFX_1_16


def run(*command: str | Path) -> None:
    if subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(f"Set-up stopped, because this failed: {' '.join(map(str, command))}")


def install_uv() -> None:
    if not UV.exists():
        run(sys.executable, "-m", "venv", TOOLS / "uv")
        run(UV.with_name("python"), "-m", "pip", "install", "--quiet", UV_REQUIREMENT)


def find_python(line: Line) -> str:
    """Returns an installed interpreter for the line, or a version for uv to download."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for version in line.pythons:
        for candidate in [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]:
            # A pyenv shim is on PATH even when its version is not selected, and then fails.
            if candidate and not subprocess.run([candidate, "-V"], capture_output=True).returncode:
                return str(candidate)
    return line.pythons[0]


def main() -> None:
    line = choose_line(platform.system(), platform.machine(), platform.libc_ver())
    constraints = ROOT / "constraints" / f"tfx-{line.version}.txt"
    inputs = constraints.read_bytes() + (ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)
    digest = hashlib.sha256(inputs).hexdigest()
    venv = ROOT / ".venv"
    stamp = venv / "installed.sha256"
    install_uv()
    if stamp.exists() and stamp.read_text() == digest:
        return
    if not shutil.which("c++"):
        sys.exit("TFX's dependency pyfarmhash builds from source. Install a C++ compiler, such as g++.")
    print(f"Installing TFX {line.version} into .venv; this takes a few minutes, once.", flush=True)
    if not (venv / "bin" / "python").exists():
        run(UV, "venv", "--quiet", "--no-project", "--python", find_python(line), venv)
    package = f".[dev,tfx{line.version.replace('.', '')}]"
    # Without compiled bytecode, every import of TFX takes half a minute.
    options = ["--quiet", "--compile-bytecode", "--python", str(venv), "--constraints", str(constraints)]
    run(UV, "pip", "install", *options, "--editable", package)
    stamp.write_text(digest)


if __name__ == "__main__":
    main()
