#!/usr/bin/env bash
# Installs a wheel, a git URL and ./light without constraints.txt, and runs each outside the checkout.
# Needs python3.14 and python3.15. The git URL installs the last commit.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
uv=$checkout/.venv/bin/uv
directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
cd "$directory"
# Every job imports torch, and would compile it again without cached bytecode.
export PYTHONDONTWRITEBYTECODE=
echo '他平时喜欢锻练身体。' > input.txt

create_environment() {
    local name=$1 python=$2 requirement=$3
    echo "Installing $name on $python"
    "$uv" venv --quiet --python "$(command -v "$python")" "$name"
    "$uv" pip install --quiet --python "$name/bin/python" --refresh-package bertc "$requirement"
}

assert_corrects() {
    "$1/bin/bertc" correct "$2" input.txt | grep '。$'
}

assert_needs_onnxruntime() {
    if "$@" 2> error.txt; then
        echo "Expected a failure from: $*" >&2
        exit 1
    fi
    grep 'onnxruntime.*3\.14' error.txt
}

"$uv" build --quiet --wheel --out-dir dist "$checkout"
create_environment wheel python3.15 "$(echo dist/*.whl)[onnx,serve]"
wheel/bin/bertc run --preset smoke
assert_corrects wheel results/bundles/corrector
wheel/bin/bertc proofread results/bundles/corrector input.txt --out proofread
assert_needs_onnxruntime wheel/bin/bertc onnx results/bundles/corrector exported

mkdir second_run
create_environment git python3.14 "bertc[onnx] @ git+file://$checkout"
(cd second_run && ../git/bin/bertc run results/bundles/corrector.int8 --preset smoke)

create_environment light python3.14 "$checkout/light"
assert_corrects light second_run/results/bundles/corrector.int8

create_environment light_without_onnx python3.15 "$checkout/light"
assert_needs_onnxruntime light_without_onnx/bin/bertc correct second_run/results/bundles/corrector.int8 input.txt
echo "Every install works."
