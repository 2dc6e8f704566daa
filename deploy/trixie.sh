#!/bin/sh
# Runs a command on this checkout in a Debian 13 root, whose glibc and Python the TFX 1.21 stack needs.
# Needs root, and debootstrap if the directory is new. Usage, from the checkout: deploy/trixie.sh DIRECTORY COMMAND...
set -eu
root=$(realpath -m "${1:?name a directory for the Debian 13 root}")
shift
[ -d "$root" ] || { mkdir -p "$root" && debootstrap --variant=minbase trixie "$root"; }
if [ "$root" = / ] || ! grep -qs '^13' "$root/etc/debian_version"; then
    echo "$root is not a Debian 13 root of its own." >&2
    exit 2
fi

mkdir -p "$root/checkout"
cp /etc/resolv.conf /etc/hosts "$root/etc/"
cp "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" "$root/etc/host-ca.crt"
install /dev/stdin "$root/usr/sbin/policy-rc.d" <<'END'
#!/bin/sh
exit 101 # no package may start a service
END
install /dev/stdin "$root/enter" <<'END'
#!/bin/sh -e
if [ ! -e /.ready ]; then
    apt-get update -qq
    apt-get install -qqy --no-install-recommends \
        ca-certificates python3-venv python3-dev g++ make redis-server curl chromium
    touch /.ready
fi
cd /checkout
exec "$@"
END

# shellcheck disable=SC2016
exec unshare --mount sh -ec '
    mount -t proc proc "$0/proc"
    mount --rbind /dev "$0/dev"
    mount --rbind /sys "$0/sys"
    mount --bind . "$0/checkout"
    exec chroot "$0" env -i PATH=/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8 DEBIAN_FRONTEND=noninteractive \
        SSL_CERT_FILE=/etc/host-ca.crt PIP_CERT=/etc/host-ca.crt /enter "$@"' "$root" "$@"
