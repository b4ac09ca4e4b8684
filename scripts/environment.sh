# Sourced by the scripts beside it: `install EXTRAS` makes .venv in the checkout, and puts it first on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Refuses a driver that PyPI's PyTorch cannot use before that is fetched. Later, htserve checks for itself.
check_driver() {
    local cuda
    cuda=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\.[0-9]*\).*/\1/p') || true
    if [[ -z $cuda || ${cuda%.*} -ge 13 ]] || compgen -G "$root/.venv/lib/*/site-packages/torch" >/dev/null; then
        return
    fi
    echo "The NVIDIA driver is for CUDA $cuda, and PyTorch needs 13. Update it to 580 or later, or pass --device cpu." >&2
    if [[ ${cuda%.*} -eq 12 && ${cuda#*.} -ge 4 ]]; then
        local python
        printf -v python %q "$root/.venv/bin/python"
        printf 'Or first run: python3 -m venv %q && %s\n' "$root/.venv" \
            "$python -m pip install uv && $python -m uv pip install --torch-backend cu128 torch==2.11.0+cu128" >&2
    fi
    return 1
}

install() {
    local venv=$root/.venv extras=${1:+[$1]}
    local stamp=$venv/installed$extras
    if [[ ! -x $venv/bin/pip ]]; then
        python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("htserve needs Python 3.11 or later.")'
        python3 -m venv "$venv"
    fi
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing htserve$extras into $venv, with what pyproject.toml lists for it." >&2
        echo "The first time, this fetches PyTorch with CUDA: about 3 GB, and 6 GB on disk." >&2
        "$venv/bin/pip" install --quiet --editable "$root$extras"
        cp "$root/pyproject.toml" "$stamp"
    fi
    export PATH=$venv/bin:$PATH
}
