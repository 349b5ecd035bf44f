#!/usr/bin/env bash
# Installs what is missing, and says so first: system packages, uv, and .venv from the lock file.
# With the argument `lock`, writes the lock file anew before that last step. With `test`, also installs what only the
# tests need.
set -euo pipefail
cd "$(dirname "$0")/.."

say() { echo "setup: $*" >&2; }
has() { command -v "$1" >/dev/null; }

install_system_packages() {
    local packages=() as_root=()
    has bwrap || packages+=(bubblewrap)
    has git || packages+=(git)
    [ "${1:-}" != test ] || has chromium || packages+=(chromium)
    [ "${1:-}" != test ] || has busybox || packages+=(busybox)
    if [ "${1:-}" = test ] && has apt-get; then
        has skopeo || packages+=(skopeo)
        has umoci || packages+=(umoci)
    fi
    has tmux || packages+=(tmux)
    [ -x /usr/bin/python3 ] || packages+=(python3)
    if has apt-get && ! has uv && ! python3 -c 'import ensurepip' 2>/dev/null; then packages+=(python3-venv); fi
    [ ${#packages[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    say "installing the system packages ${packages[*]}${as_root[*]:+, with sudo}"
    if has apt-get; then
        "${as_root[@]}" apt-get update -qq &&
            "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${packages[@]}" >/dev/null && return
    elif has dnf; then
        "${as_root[@]}" dnf install -y -q "${packages[@]}" && return
    fi
    say "could not install them. Install ${packages[*]} yourself, then run this again. The sandbox needs Linux."
    exit 2
}

# The tests pull images from a real registry. Installing its package would start it as a service, so it is only unpacked.
unpack_registry() {
    if has docker-registry || [ -x .tools/registry/usr/bin/docker-registry ] || ! has apt-get; then return; fi
    say "unpacking docker-registry into .tools"
    mkdir -p .tools/registry
    (cd .tools/registry && apt-get download -qq docker-registry 2>/dev/null && dpkg -x ./*.deb . && rm ./*.deb) ||
        say "could not download it, so the tests of images will be skipped"
}

find_uv() {
    if has uv; then echo uv && return; fi
    if [ ! -x .tools/bin/uv ]; then
        say "installing uv into .tools"
        python3 -m venv .tools >&2
        .tools/bin/pip install -qq uv >&2
    fi
    echo .tools/bin/uv
}

# Each candidate is run, because a pyenv shim of the right name can exist and fail.
find_python() {
    local candidate
    for candidate in ${PYTHON:-} python3.12 python3 /usr/bin/python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python; do
        "$candidate" -c 'import sys; assert sys.version_info[:2] == (3, 12); print(sys.executable)' 2>/dev/null && return
    done
    say "found no Python 3.12, so uv is fetching one"
    "$uv" python install --no-bin 3.12 >&2
    "$uv" python find --managed-python 3.12
}

install_system_packages "$@"
[ "${1:-}" != test ] || unpack_registry
wanted() { { pwd && cat pyproject.toml requirements.lock; } | cksum; }
if [ "${1:-}" != lock ] && [ -x .venv/bin/python ] && [ "$(cat .venv/.installed 2>/dev/null)" = "$(wanted)" ]; then exit; fi

uv=$(find_uv)
if ! .venv/bin/python -c '' 2>/dev/null; then
    python=$(find_python)
    "$uv" venv -q --clear --python "$python" .venv
fi
if [ "${1:-}" = lock ]; then
    "$uv" pip compile -q --python .venv/bin/python --universal --all-extras --no-header --no-annotate \
        pyproject.toml -o requirements.lock
fi
say "installing the Python packages of requirements.lock into .venv (about 6 GB)"
"$uv" pip sync -q --python .venv/bin/python requirements.lock
# Compiling takes longer than installing. This leaves out over a quarter of the source, of which little is imported.
# Some packages ship files that are not meant to compile.
seldom_imported='/tests/|/transformers/models/(?!auto/)[^/]+/|/litellm/proxy/[^/]+/|/torch/testing/_internal/|/mypy/'
(cd .venv/lib && ../bin/python -W ignore -m compileall -qq -j 0 -x "$seldom_imported" .) || true
"$uv" pip install -q --python .venv/bin/python --no-deps -e .
wanted >.venv/.installed
