# Sourced by the scripts `install`, `demo` and `test`, from the project's root. Installs only what is missing.

# uv does not compile bytecode on installation. Without .pyc files, every process would recompile PyTorch's modules.
unset PYTHONDONTWRITEBYTECODE

# Each argument is PROGRAM=PACKAGES. Installs the Debian PACKAGES of each PROGRAM that is not on PATH.
install_programs() {
    local missing=() pair sudo_prefix=()
    for pair in "$@"; do
        command -v "${pair%%=*}" >/dev/null || read -r -a missing <<<"${missing[*]-} ${pair#*=}"
    done
    ((${#missing[@]})) || return 0
    if ! command -v apt-get >/dev/null; then
        echo "Install these, or your system's equivalents, and run this again: ${missing[*]}" >&2
        exit 2
    fi
    [[ $(id -u) == 0 ]] || sudo_prefix=(sudo)
    "${sudo_prefix[@]}" apt-get update -qq
    "${sudo_prefix[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# Installs uv into the given directory, and prints the path of its executable. Any version of python3 works.
bootstrap_uv() (
    local arguments=(install --quiet --disable-pip-version-check --constraint "$PWD/scripts/constraints.txt" uv)
    # In the project's directory, pyenv would select the missing interpreter that .python-version names.
    cd "$1" || exit
    if python3 -m pip --version &>/dev/null; then
        python3 -m pip "${arguments[@]}" --target . >&2
    else
        python3 -m venv . >&2 && bin/pip "${arguments[@]}" >&2
    fi && echo "$1/bin/uv"
)

# Creates .venv with the Python that .python-version names. If that version is not installed, uv downloads it.
create_environment() (
    local version python uv
    version=$(<.python-version)
    python=${PYTHON:-python$version}
    if [[ -n ${PYTHON-} ]] || "$python" -c "import ensurepip" &>/dev/null; then
        "$python" -m venv .venv
        return
    fi
    scratch_directory=$(mktemp -d)
    trap 'rm -rf "$scratch_directory"' EXIT
    if ! { uv=$(command -v uv || bootstrap_uv "$scratch_directory") &&
        "$uv" venv --seed --allow-existing --python "$version" .venv; }; then
        echo "Could not get Python $version. Install it, or set PYTHON to its path, and run this again." >&2
        exit 2
    fi
)

require_environment_version() {
    local expected actual
    expected=$(<.python-version)
    [[ -x .venv/bin/python ]] || return 0
    actual=$(.venv/bin/python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    [[ $actual != "$expected" ]] || return 0
    echo ".venv uses Python $actual, and this project needs $expected. Remove .venv, and run this again." >&2
    exit 2
}

# Installs the project into .venv, unless .venv is up to date. The argument is the extras, such as "[dev]", or "".
install_project() {
    local stamp=".venv/installed$1"
    require_environment_version
    [[ -x .venv/bin/pip ]] || create_environment
    if [[ ! -e $stamp || $(find pyproject.toml scripts/constraints.txt ./*/requirements.txt -newer "$stamp") ]]; then
        # uv is used because pip takes minutes to extract PyTorch's CUDA libraries.
        .venv/bin/pip install --quiet --constraint scripts/constraints.txt uv
        .venv/bin/uv pip install --quiet --python .venv --constraint scripts/constraints.txt --editable ".$1"
        touch "$stamp"
    fi
    export PATH="$PWD/.venv/bin:$PATH"
}

install_emulators() {
    install_programs qemu-system-arm=qemu-system-arm qemu-aarch64=qemu-user
}
