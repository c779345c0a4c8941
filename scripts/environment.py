"""Creates one of the project's environments. Needs only the standard library.

tfx        .venv, with the newest TFX line that this machine can run, and all that development needs
core       .venv-core, with the core alone
core-test  .tools/core, with the core and what its tests need, on the newest Python and libraries
"""

from __future__ import annotations

import argparse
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
CORE_PYTHONS = ("3.15", "3.14", "3.13", "3.12", "3.11", "3.10")


def choose_line(system: str, machine: str, libc: tuple[str, str]) -> Line:
    """Returns the newest line that has wheels for the platform, or exits with the reason."""
    if (system, machine) == ("Darwin", "arm64"):
        return TFX_1_21
    if (system, machine) != ("Linux", "x86_64"):
        sys.exit(
            f"TFX has no wheels for {system} on {machine}. Use Linux on x86-64 "
            "(a container or WSL will do) or Apple silicon. `make core` needs no TFX."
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


def find_python(versions: tuple[str, ...]) -> str:
    """Returns the first of these Pythons that is installed, or else the first version, for uv to download."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for version in versions:
        for candidate in [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]:
            # A pyenv shim is on PATH even when its version is not selected, and then fails.
            if candidate and not subprocess.run([candidate, "-V"], capture_output=True).returncode:
                return str(candidate)
    return versions[0]


def install(venv: Path, pythons: tuple[str, ...], *arguments: str | Path) -> None:
    if not (venv / "bin" / "python").exists():
        run(UV, "venv", "--quiet", "--no-project", "--python", find_python(pythons), venv)
    # Without compiled bytecode, every import of TFX takes half a minute.
    run(UV, "pip", "install", "--quiet", "--compile-bytecode", "--python", venv, *arguments)


def set_up_tfx() -> None:
    line = choose_line(platform.system(), platform.machine(), platform.libc_ver())
    constraints = ROOT / "constraints" / f"tfx-{line.version}.txt"
    inputs = constraints.read_bytes() + (ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)
    digest = hashlib.sha256(inputs).hexdigest()
    venv = ROOT / ".venv"
    stamp = venv / "installed.sha256"
    if stamp.exists() and stamp.read_text() == digest:
        return
    if not shutil.which("c++"):
        sys.exit("TFX's dependency pyfarmhash builds from source. Install a C++ compiler, such as g++.")
    print(f"Installing TFX {line.version} into .venv; this takes a few minutes, once.", flush=True)
    package = f".[dev,tfx{line.version.replace('.', '')}]"
    install(venv, line.pythons, "--constraints", constraints, "--editable", package)
    # An editable install compiles none of its own.
    run(venv / "bin" / "python", "-m", "compileall", "-q", ROOT / "component")
    stamp.write_text(digest)


def set_up_core(venv: Path, package: str) -> None:
    """Installs a wheel of the checkout as it is now, as a user would, so nothing outside the wheel can help it."""
    install(venv, CORE_PYTHONS, "--reinstall-package", "tfx-balance", package)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("environment", nargs="?", choices=["tfx", "core", "core-test"], default="tfx")
    environment = parser.parse_args().environment
    install_uv()
    if environment == "tfx":
        set_up_tfx()
    elif environment == "core":
        set_up_core(ROOT / ".venv-core", ".")
        print("The command is .venv-core/bin/tfx-balance.")
    else:
        set_up_core(TOOLS / "core", ".[test]")


if __name__ == "__main__":
    main()
