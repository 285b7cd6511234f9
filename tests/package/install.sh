#!/usr/bin/env bash
# Installs Tensorrelay in a new environment, FOLDER/.venv, for installed.py to check. It needs a package index.
#
#   install.sh FOLDER wheel|git [PYTHON]
#
# FOLDER/oldest-ray gets the oldest Ray that pyproject.toml allows, to be put first on PYTHONPATH.
# `wheel` builds FOLDER/dist from the working tree. `git` has pip install the last commit.
set -euo pipefail
folder=$1 source=$2
root=$(cd "$(dirname "$0")/../.." && pwd)
python=${3:-$root/.venv/bin/python}
uv=("$root/.venv/bin/uv" --quiet --system-certs)

case $source in
wheel)
    # From a copy, since what an earlier build left in the tree would hide a file that this one misses.
    mkdir "$folder/source"
    git -C "$root" ls-files -z --cached --others --exclude-standard |
        tar -C "$root" --null --ignore-failed-read -cT - | tar -C "$folder/source" -x
    "${uv[@]}" build --python "$python" --out-dir "$folder/dist" "$folder/source"
    rm -r "$folder/source"
    "${uv[@]}" venv --python "$python" "$folder/.venv"
    "${uv[@]}" pip install --python "$folder/.venv" --constraint "$root/constraints.txt" "$folder"/dist/*.whl
    ;;
git)
    "$python" -m venv "$folder/.venv"
    "$folder/.venv/bin/pip" install --quiet --constraint "$root/constraints.txt" "git+file://$root"
    ;;
*)
    echo "usage: install.sh FOLDER wheel|git [PYTHON]" >&2
    exit 2
    ;;
esac

oldest=$(sed -n 's/^ *"ray>=\([0-9.]*\)",$/\1/p' "$root/pyproject.toml")
"${uv[@]}" pip install --python "$folder/.venv" --target "$folder/oldest-ray" --no-deps "ray==$oldest"
