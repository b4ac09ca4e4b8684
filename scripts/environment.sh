# Sourced by the scripts beside it: `install EXTRAS` makes .venv in the checkout, and puts it first on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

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
