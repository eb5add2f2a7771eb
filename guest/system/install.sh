#!/bin/sh
# Installs this guest kit into the running guest, or into the image that is mounted at ROOT.
#     sh install.sh [ROOT]
set -eu
umask 022

# Arguments: the exit code, the error message and the remedy.
exit_with_error() {
    printf 'error  %s\n       fix: %s\n' "$2" "$3" >&2
    exit "$1"
}

kit=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
[ -d "${1-/}" ] || exit_with_error 2 "\"${1-}\" is not a directory" \
    "specify the directory where the image is mounted"
root=$(CDPATH='' cd -- "${1-/}" && pwd -P)
root=${root%/}
arguments=$(cat "$kit/cmdline")
units=$root/etc/systemd/system

[ -d "$units" ] || exit_with_error 2 "$root/ is not a systemd root: $units does not exist" \
    "specify the image's root; with another init system, run rtpart-tune and then 'rtpart-agent serve' at boot"
[ -w "$units" ] || exit_with_error 3 "cannot write to $units" "run this again with sudo"
# The arguments would isolate the wrong CPUs of a host, and change how it boots.
if [ -z "$root" ] && { ! systemd-detect-virt --quiet --vm || [ -e /var/lib/rtpart/journal.json ]; }; then
    exit_with_error 2 "this machine is not a guest" \
        "run this in the guest, or specify the directory where its image is mounted"
fi

# The package rtpart-agent contains these files, and copies here would hide its upgrades.
if [ ! -e "$root/usr/bin/rtpart-agent" ]; then
    install -D -m 755 -t "$root/usr/local/bin" "$kit/rtpart-agent" "$kit/rtpart-tune" "$kit/rtpart-follow-time"
    install -D -m 644 -t "$units" "$kit"/rtpart-*.service
    mkdir -p "$units/multi-user.target.wants"
    ln -sf ../rtpart-agent.service "$units/multi-user.target.wants/"
    install -D -m 644 "$kit/needrestart.conf" "$root/etc/needrestart/conf.d/rtpart-guest.conf"
fi

# Ubuntu confines ptp4l. The rules are also installed if linuxptp is not, because it may be installed later.
if [ -d "$root/etc/apparmor.d" ]; then
    overrides=$root/etc/apparmor.d/local/usr.sbin.ptp4l
    include='include if exists <local/rtpart-ptp4l>'
    install -D -m 644 "$kit/apparmor-ptp4l" "$root/etc/apparmor.d/local/rtpart-ptp4l"
    grep -qsxF "$include" "$overrides" || printf '\n%s\n' "$include" >>"$overrides"
fi

drop_in=$root/etc/default/grub.d/rtpart.cfg
if [ -n "$arguments" ] || [ -e "$drop_in" ]; then
    [ -x "$root/usr/sbin/update-grub" ] || exit_with_error 1 "the agent is installed, but update-grub is missing" \
        "add these to the guest's kernel command line: $arguments"
    mkdir -p "${drop_in%/*}"
    printf 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX %s"\n' "$arguments" >"$drop_in"
    if [ -z "$root" ]; then
        update-grub
    else
        # The mounts are private to the namespace. os-prober would list this machine's systems in the image's menu.
        unshare --mount sh -ec 'for directory in dev proc sys; do mount --rbind "/$directory" "$0/$directory"; done
            GRUB_DISABLE_OS_PROBER=true chroot "$0" /usr/sbin/update-grub' "$root"
    fi
fi
echo "the kit is installed, and takes effect when the guest next boots"
