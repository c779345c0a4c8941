#!/usr/bin/env bash
# Runs the tests on TFX 1.21. Where glibc is too old for it, they run in a Debian 13 tree under .tools/,
# which takes root, debootstrap and a C++ compiler. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

if .venv/bin/python -c 'import importlib.metadata as m, sys; sys.exit(not m.version("tfx").startswith("1.21."))'; then
  exec .venv/bin/pytest -n 2 --dist loadfile "$@"
fi
if [ "$(id -u)" != 0 ] || ! command -v debootstrap > /dev/null; then
  echo "TFX 1.21 needs glibc 2.39. To test it in a Debian 13 tree, install debootstrap and run this as root." >&2
  exit 1
fi

tree=$PWD/.tools/trixie
if [ ! -e "$tree/venv" ]; then
  debootstrap --variant=minbase --include=python3 trixie "$tree" > .tools/debootstrap.log
  chroot "$tree" /usr/bin/python3 -m venv --without-pip /venv
fi
python=$(.venv/bin/python -c 'from scripts.environment import *; print(find_python(("3.13",)))')
.tools/uv/bin/uv pip install --quiet --compile-bytecode --python "$python" --python-platform x86_64-manylinux_2_39 \
  --target "$tree/venv/lib/python3.13/site-packages" --constraints constraints/tfx-1.21.txt \
  --requirements pyproject.toml --extra dev --extra tfx121

# The mounts exist only in this private namespace. TensorFlow aborts without /proc.
mkdir -p "$tree/src"
cp /etc/hosts "$tree/etc/hosts"
exec unshare --mount bash -euc '
  tree=$1; shift
  mount -t proc proc "$tree/proc"
  mount --rbind /dev "$tree/dev"
  mount --bind . "$tree/src"
  inside() { chroot "$tree" env -i --chdir=/src HOME=/root PYTHONDONTWRITEBYTECODE=1 PATH=/venv/bin:/usr/bin LANG=C.UTF-8 python "$@"; }
  inside -m pip install --quiet --no-index --no-deps --no-build-isolation --force-reinstall .
  inside -m pytest -n 2 --dist loadfile "$@"
' bash "$tree" "$@"
