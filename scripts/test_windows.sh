#!/usr/bin/env bash
# Runs some of the core's tests on a wheel of the checkout, with conda-forge's Python for Windows under Wine.
# It needs micromamba, and Debian's packages wine and wine64. Arguments go to pytest, in place of the list below.
set -euo pipefail
cd "$(dirname "$0")/.."

home=$PWD/.tools/windows
export WINEPREFIX=$home/wine WINEDEBUG=-all
# Wine 8's own C library lacks functions that NumPy 2 calls, so Microsoft's, which comes with Python, goes first.
# Wine is also kept from offering to download .NET and a browser, and from waiting in its debugger after a crash.
export WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml,winedbg.exe='
export WINEPATH=Z:$home/python/Library/bin
python=$home/python/python.exe

# Python under Wine fails to start if its standard streams are files, so they are pipes.
windows() { true | wine "$@" 2>&1 | cat; }

if [ ! -e "$python" ]; then
  CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet --prefix "$home/python" --platform win-64 \
    --override-channels --channel conda-forge python=3.11
  # Linux tells this folder from Lib, and Wine might take the wrong one.
  rm -rf "$home/python/lib"
fi
windows winecfg -v win10
.tools/uv/bin/uv pip install --quiet --target "$home/python/Lib/site-packages" --only-binary :all: \
  --python-platform x86_64-pc-windows-msvc --python-version 3.11 \
  --requirement pyproject.toml hypothesis pandas pillow pip psutil pytest scikit-learn

# Only an installer that runs on Windows makes tfx-balance.exe.
rm -rf "$home/dist"
.tools/uv/bin/uv build --quiet --wheel --out-dir "$home/dist"
windows "$python" -m pip install --quiet --no-index --no-deps --force-reinstall --no-warn-script-location \
  "Z:$(echo "$home"/dist/*.whl)"

# Wine 8 makes no symbolic links.
[ $# != 0 ] || set -- tests/storage/test_{native_paths,files}.py tests/standalone/test_output_folder.py \
  tests/artifact/test_format_{1,2,3}.py tests/test_randomness.py \
  tests/writing/test_golden_cuts.py::test_a_cut_gives_its_golden_values -k 'not test_links'
windows "$python" -m pytest --core -p no:cacheprovider "$@"
