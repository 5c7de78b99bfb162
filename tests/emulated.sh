#!/bin/sh
# Runs tests on an emulated CPU: emulated.sh aarch64|x86_64 CPU [pytest's arguments]
# It needs Debian or Ubuntu on x86-64 with qemu-user and micromamba, no root, and the test environment's Python in $PYTHON.
set -eu
arch=$1 cpu=$2
shift 2
python=$(command -v "${PYTHON:-python3}")
root=$(realpath -m "${EMULATED:-.venv/emulated}")
mkdir -p "$root"

if [ "$arch" = aarch64 ]; then
    if [ ! -e "$root/ready" ]; then
        # apt gets a state of its own, so that the system's packages stay as they are.
        mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"
        : >"$root/apt/status"
        apt="apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State=$root/apt
             -o Dir::State::status=$root/apt/status -o Dir::Cache=$root/apt -o Debug::NoLocking=1"
        $apt update
        $apt install --download-only --no-install-recommends libc6 libstdc++6
        for package in "$root"/apt/archives/*.deb; do dpkg -x "$package" "$root/system"; done
        version=$(cat .python-version)  # which is later than Debian's
        micromamba create --quiet --yes --prefix "$root/python" --channel conda-forge --platform linux-aarch64 \
            --no-pyc "python=$version"
        "$python" -m pip install --quiet --upgrade --target "$root/packages" --only-binary :all: \
            --python-version "$version" --platform manylinux_2_28_aarch64 \
            --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
            hypothesis llvmlite ml_dtypes networkx numpy onnx platformdirs pytest rich threadpoolctl typer
        touch "$root/ready"
    fi
    options="-L $root/system" guest=$root/python/bin/python3
    mkdir -p "$root/packages/stratagemm"
    cp -r api/. codegen core frontends graph lowering runtime schedules strategy "$root/packages/stratagemm"
    export PYTHONPATH="$root/packages"
else
    options= guest=$python
fi

# This script becomes sys.executable, so the interpreters that tests start are emulated too.
launcher=$root/python-$arch-$cpu
printf '#!/bin/sh\nexec qemu-%s -cpu %s %s %s "$@"\n' "$arch" "$cpu" "$options" "$guest" >"$launcher"
chmod +x "$launcher"
exec "$launcher" -c 'import sys, pytest; sys.executable = sys.argv[1]; sys.exit(pytest.main(sys.argv[2:]))' \
    "$launcher" -p no:cacheprovider "$@"
