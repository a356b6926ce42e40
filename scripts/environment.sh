# shellcheck shell=bash
# Sourced by the other scripts. `use_environment [extra]` installs this checkout into .venv (or
# $DEEPINV_VENV), again whenever pyproject.toml changes, and puts that environment on the PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
    local venv=${DEEPINV_VENV:-$root/.venv} extra=${1:-}
    local stamp=$venv/installed-${extra:-base}.toml
    if [ ! -x "$venv/bin/pip" ]; then
        "${PYTHON:-python3}" -m venv "$venv"
    fi
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing into $venv. PyTorch is large, so the first time takes minutes." >&2
        "$venv/bin/pip" install --quiet --editable "$root${extra:+[$extra]}" >&2
        cp "$root/pyproject.toml" "$stamp"
    fi
    export PATH="$venv/bin:$PATH"
}
