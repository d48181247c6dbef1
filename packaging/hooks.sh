# What the .deb and the .rpm do around their files.
set -e
umask 022
program=/opt/nodetally/bin/nodetally
link=/usr/local/bin/nodetally
# There from the first install until removal, so that an upgrade enables nothing that was disabled.
enabled_once=/opt/nodetally/.enabled-once

has() { command -v "$1" >/dev/null; }
booted() { [ -d /run/systemd/system ]; }
reload_units() { if booted; then systemctl daemon-reload || true; fi; }
may_start() { [ ! -x /usr/sbin/policy-rc.d ] || /usr/sbin/policy-rc.d nodetally start; }

# The unit that `nodetally install` wrote would hide the package's. Only that command writes
# the sysusers file, so a unit without it is the administrator's own, and stays.
take_over() {
    unit=/etc/systemd/system/nodetally.service
    [ -e /etc/sysusers.d/nodetally.conf ] || return 0
    if [ -f $unit ] && [ ! -L $unit ]; then
        mv $unit $unit.replaced
        echo "nodetally: the earlier unit is now $unit.replaced; drop-ins still apply"
    fi
    rm -f /etc/sysusers.d/nodetally.conf /etc/systemd/system/nodetally-repair.service
    if [ -L $link ]; then ln -sfn $program $link; fi
    rm -f $enabled_once
    # It may hold the user's Ray, so it is not ours to delete.
    if [ -e /opt/nodetally/pyvenv.cfg ]; then
        echo "nodetally: the virtual environment in /opt/nodetally is left, but no longer used"
    fi
}

set_up() {
    take_over
    # Not a file of the package, or an upgrade would stop to ask whose version to keep.
    if [ ! -e /etc/nodetally/config.toml ] && [ ! -L /etc/nodetally/config.toml ]; then
        mkdir -p /etc/nodetally
        cp /opt/nodetally/share/nodetally/config.toml /etc/nodetally/
    fi
    if has systemd-sysusers; then systemd-sysusers nodetally.conf; fi
    start=try-restart
    if [ ! -e $enabled_once ] && has systemctl; then
        # `reenable` also mends the link to a unit that was replaced. A masked unit refuses.
        systemctl --quiet --no-reload reenable nodetally.service || true
        touch $enabled_once
        start=restart
    fi
    reload_units
    # nodetally-ray is not restarted: that would drain the node, and it rides out this restart.
    if booted && may_start; then
        systemctl $start nodetally.service ||
            echo "nodetally: the service did not start; see journalctl -u nodetally" >&2
        systemctl --no-block try-restart nodetally-repair.service || true
    fi
}

take_down() {
    # Ray's node goes first, and drains while the daemon still answers.
    for unit in nodetally-repair.service nodetally-ray.service nodetally.service; do
        if booted; then systemctl stop $unit || true; fi
        if has systemctl; then systemctl --quiet --no-reload disable $unit || true; fi
    done
    if [ "$(readlink $link)" = $program ]; then rm $link; fi
    rm -f $enabled_once
}

# Slurm drains a node whose prolog is missing, and slurm.conf is seldom changed for one node.
leave_slurm_hooks() {
    hooks=/opt/nodetally/share/nodetally
    mkdir -p $hooks
    for name in prolog epilog health-check; do
        printf '#!/bin/sh\n# nodetally was removed. Delete this once slurm.conf no longer names it.\n' \
            >$hooks/slurm-$name
        chmod 755 $hooks/slurm-$name
    done
}

slurm_names_hooks() {
    grep -rqs /opt/nodetally/share/nodetally/slurm- /etc/slurm /etc/slurm-llnl /run/slurm/conf/
}

after_removal() {
    # A slurm.conf may be anywhere, so slurmd itself is sign enough.
    if has slurmd || slurm_names_hooks; then leave_slurm_hooks; fi
}

purge() {
    # Since the removal, a tarball or a wheel may have taken the package's place.
    [ ! -e $program ] || return 0
    rm -rf /etc/nodetally /var/lib/nodetally /etc/systemd/system/nodetally.service.replaced \
        /etc/systemd/system/nodetally.service.d /etc/systemd/system/nodetally-ray.service.d \
        /etc/systemd/system/nodetally-repair.service.d /opt/nodetally
    if slurm_names_hooks; then leave_slurm_hooks; fi
}
