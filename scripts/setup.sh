# What scripts/demo and the test scripts share. Sourcing it moves to the repository's root.
# It talks on stderr, which leaves stdout to the model's answer.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

say() {
    echo "trueno: $*" >&2
}

have() {
    command -v "$1" >/dev/null
}

find_python() {
    local python
    for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    say "needs Python 3.11 or newer: install it, or name it in the variable PYTHON"
    return 1
}

# apt_install PURPOSE PACKAGE...: fails, and says what is missing, where it can't or may not.
apt_install() {
    local purpose=$1 answer=n
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    shift
    if have apt-get && [ "$(id -u)" = 0 ]; then
        answer=y
    elif have apt-get && have sudo && [ -t 0 ]; then
        read -r -p "trueno: install $purpose with 'sudo apt-get install $*'? [y/N] " answer || true
        apt=(sudo "${apt[@]}")
    fi
    if [[ $answer == [yY]* ]]; then
        say "installing $purpose: $*"
        "${apt[@]}" update >&2 || true # One dead source need not stop the install.
        "${apt[@]}" install -y --no-install-recommends "$@" >&2 && return
    fi
    say "missing $purpose (on Debian or Ubuntu: sudo apt-get install $*)"
    return 1
}

# apt_install_missing PURPOSE PACKAGE...: does nothing on systems without dpkg.
apt_install_missing() {
    local purpose=$1 package missing=()
    shift
    have dpkg-query || return 0
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *"ok installed"* ]] ||
            missing+=("$package")
    done
    [ ${#missing[@]} = 0 ] || apt_install "$purpose" "${missing[@]}"
}

# install_extras EXTRA...: makes .venv if need be. pip runs again only when pyproject.toml changes.
install_extras() {
    local python extra stale=() checksum
    if ! .venv/bin/python -c 'import pip' 2>/dev/null; then
        python=$(find_python)
        if ! "$python" -c 'import ensurepip' 2>/dev/null; then
            apt_install "Python's venv module" \
                "$("$python" -c 'import sys; print("python3.%d-venv" % sys.version_info.minor)')"
        fi
        say "creating the virtual environment $PWD/.venv"
        "$python" -m venv .venv
        rm -f .venv/.installed-*
    fi
    checksum="$PWD $(cksum <pyproject.toml)" # An editable install points at this folder.
    for extra in "$@"; do
        [ "$(cat ".venv/.installed-$extra" 2>/dev/null)" = "$checksum" ] || stale+=("$extra")
    done
    [ ${#stale[@]} != 0 ] || return 0
    say "installing trueno with the extras: ${stale[*]}"
    .venv/bin/python -m pip install --quiet --disable-pip-version-check \
        --editable ".[$(IFS=, && echo "${stale[*]}")]" >&2
    # pip compiles what it copies, but not an editable install.
    .venv/bin/python -m compileall -q trueno >&2 || true
    for extra in "${stale[@]}"; do
        echo "$checksum" >".venv/.installed-$extra"
    done
}

# A piece that cannot be installed is passed over: the tests that need it fail, and name it.
install_test_tools() {
    apt_install_missing "Mesa's Vulkan and OpenGL drivers" \
        mesa-vulkan-drivers libvulkan1 libegl1 libegl-mesa0 libgl1-mesa-dri || true
    have g++ || apt_install "a C++ compiler for the CUDA simulator" g++ || true
    have chromium || have chromium-browser || apt_install "a browser for the chat page" chromium || true
    install_extras dev
    export PATH=$PWD/.venv/bin:$PATH
    python scripts/install-tools
}

test_workers() {
    local cores
    cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
    echo $((cores < 4 ? cores : 4))
}
