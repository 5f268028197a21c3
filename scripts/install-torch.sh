#!/bin/sh
# Usage: install-torch.sh PYTHON CONSTRAINTS
#
# Installs the CPU build of the PyTorch that CONSTRAINTS pins, where pip would otherwise download gigabytes of CUDA
# for nothing: on Linux without an NVIDIA GPU. Elsewhere it leaves the choice to the `pip install` that follows.
# TORCH=cpu or TORCH=default decides it by hand.
set -eu
python=$1
version=$(sed -n 's/^torch==\([0-9.]*\).*/\1/p' "$2")

case "${TORCH:-}" in
  cpu) ;;
  default) exit 0 ;;
  "") if nvidia-smi -L 2> /dev/null | grep -q '^GPU'; then exit 0; fi ;;
  *) echo "TORCH=$TORCH is not known. Give cpu or default." >&2; exit 2 ;;
esac
[ "$(uname -s)" = Linux ] || exit 0

install() { "$python" -m pip install --quiet --no-deps "$@"; }

# First what is installed already, then the sources that pip is set up with, such as a mirror, then PyTorch's index.
"$python" -m pip list --format freeze 2> /dev/null | grep -Eq "^torch==$version([+.]|\$)" && exit 0
install "torch==$version+cpu" 2> /dev/null && exit 0
install --index-url https://download.pytorch.org/whl/cpu "torch==$version+cpu" && exit 0
echo "The CPU build of PyTorch $version could not be installed. For the far larger CUDA one, set TORCH=default." >&2
exit 1
