#!/bin/sh
# Installs or upgrades a fewfed device. It keeps the key, examples, labels and model, and can be run again.
set -eu
umask 022

usage() {
    cat <<'EOF'
Usage: sudo ./install.sh [--prefix DIR] [--python PROGRAM | --environment DIR]
  --prefix DIR        install under DIR alone, with no root, user or service
  --python PROGRAM    a Python 3.11. Default: the system's, or one that uv fetches
  --environment DIR   use this virtual environment, which has fewfed's dependencies, in place of the pins
EOF
    exit "$1"
}
fail() { echo "install.sh: $*" >&2; exit 2; }

kit=$(dirname "$(readlink -f "$0")")
. "$kit/kit.env"
# A kit that is unpacked over an older one lies among that one's files.
has() { grep -q "^$1" "$kit/contents"; }
prefix='' python='' environment=''
while [ $# -gt 0 ]; do
    case $1 in
        --prefix) prefix=$(readlink -m "${2:?}") ;;
        --python) python=${2:?} ;;
        --environment) environment=$(readlink -m "${2:?}") ;;
        -h | --help) usage 0 ;;
        *) usage 2 >&2 ;;
    esac
    shift 2
done
if [ -n "$prefix" ]; then
    service=false device=$prefix/device
else
    [ "$(id -u)" = 0 ] || fail "run it with sudo, or give --prefix."
    service=true prefix=/opt/fewfed device=/var/lib/fewfed
fi

# Whatever would refuse this system does so before anything is downloaded or changed.
has node.key || [ -f "$device/node.key" ] ||
    fail "this kit only upgrades $name, and no key is installed. Install its first kit, or revoke it and add it again."
[ ! -f "$device/kit.env" ] || [ "$(head -n 1 "$device/kit.env")" = "$(head -n 1 "$kit/kit.env")" ] ||
    fail "this kit is for $name, and $device is another device's. Use that one's kit, or move the folder away."
if [ -n "$environment" ]; then
    [ -x "$environment/bin/flower-supernode" ] || fail "$environment has no Flower. Give one with fewfed's dependencies."
else
    [ "$(uname -m)-$(getconf LONG_BIT)" = aarch64-64 ] ||
        fail "a $board kit needs a 64-bit ARM system, and this is $(uname -m). Flash one, or give --environment."
    found=$(getconf GNU_LIBC_VERSION 2>/dev/null | cut -d . -f 2)
    [ "${found:-0}" -ge "$glibc" ] || fail "a $board kit needs glibc 2.$glibc or later. Flash a newer system."
    [ -n "$python" ] || python=$(command -v python3.11 || true)
    [ -n "$python" ] || ! has wheels/ || fail "there is no Python 3.11. Unpack one, and give it with --python."
fi

fetch_python() {
    if $service && ! python3 -m pip --version >/dev/null 2>&1; then
        apt-get update -qq && apt-get install -y -qq python3-pip
    fi
    # JetPack 4's pip cannot fetch for another Python, so it first fetches a newer pip, which runs from its wheel.
    download="download --quiet --no-deps --only-binary :all: --dest"
    rm -rf "$prefix/uv"
    { python3 -m pip $download "$prefix/uv" 'pip==21.3.1; python_version < "3.8"' &&
        PYTHONPATH=$(echo "$prefix"/uv/pip-*.whl) python3 -m pip $download "$prefix/uv" --python-version 3.11 \
            --platform manylinux2014_aarch64 "$uv"; } ||
        fail "there is no Python 3.11, and pip could not fetch uv. Check python3-pip and the network, or give --python."
    python3 -m zipfile -e "$prefix"/uv/uv-*.whl "$prefix/uv"
    install -m 755 "$prefix"/uv/uv-*.data/scripts/uv "$prefix/uv/uv"
    export UV_PYTHON_INSTALL_DIR="$prefix/python"
    "$prefix/uv/uv" python install --no-bin 3.11
    python=$("$prefix/uv/uv" python find --managed-python 3.11)
    rm -r "$prefix/uv"
}

mkdir -p "$prefix"
if [ -z "$environment" ]; then
    environment=$prefix/env-$(sha256sum <"$kit/requirements.txt" | cut -c 1-8)
    if [ ! -f "$environment/complete" ]; then
        [ -n "$python" ] || fetch_python
        "$python" -m venv --clear "$environment" || fail "$python cannot make an environment. Install python3-venv."
        if has wheels/; then set -- --no-index --find-links "$kit/wheels"; fi
        "$environment/bin/python" -m pip install --no-cache-dir --no-deps --only-binary :all: "$@" -r "$kit/requirements.txt"
        sync # before it is called complete
        touch "$environment/complete"
    fi
fi
rm -rf "$prefix/code.new"
mkdir "$prefix/code.new"
(cd "$kit/code" && sed -n 's|^code/||p' "$kit/contents" | xargs -d '\n' cp --parents -t "$prefix/code.new")
chmod -R a+rX "$prefix/code.new"

if $service; then systemctl stop fewfed-device 2>/dev/null || true; fi
rm -rf "$prefix/code"
mv "$prefix/code.new" "$prefix/code"
ln -sfn "$environment" "$prefix/env"
for old in "$prefix"/env-*; do
    if [ -f "$old/complete" ] && [ "$old" != "$environment" ]; then rm -r "$old"; fi
done
install -m 755 "$kit/fewfed" "$prefix/fewfed"
"$environment/bin/python" -m compileall -q "$prefix/code" # the service cannot write its own bytecode

install -d -m 700 "$device"
install -m 600 "$kit/kit.toml" "$kit/kit.env" "$kit/ca.crt" "$device"
! has node.key || install -m 600 "$kit/node.key" "$device"
[ -f "$device/owner.toml" ] || install -m 600 "$kit/owner.toml" "$device"
[ ! -d "$kit/pretrained" ] || cp -R "$kit/pretrained" "$device"
sync # a board may lose power

if ! $service; then
    printf 'Installed %s. To start it, run:\n  "%s/fewfed" device up "%s"\n' "$name" "$prefix" "$device"
    exit 0
fi
id fewfed >/dev/null 2>&1 || useradd --system --home-dir "$device" --shell /usr/sbin/nologin fewfed
# For vcgencmd on a Pi, in the service and in `doctor` alike.
if getent group video >/dev/null; then usermod --append --groups video fewfed; fi
mkdir -p "$device/hub"
chown -R fewfed: "$device"
ln -sfn "$device" "$prefix/device"
ln -sf "$prefix/fewfed" /usr/local/bin/fewfed
install -m 644 "$kit/fewfed-device.service" /etc/systemd/system
systemctl daemon-reload
systemctl enable fewfed-device
sync
systemctl start --no-block fewfed-device
runuser -u fewfed -- "$prefix/fewfed" doctor "$device" || true
echo "Installed $name as the service fewfed-device. Delete the kit, which may hold its key."
