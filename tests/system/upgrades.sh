# Each way to install, upgrade and remove it.
fake_cards
apt-get install -qq /srv/nodetally*.deb
within 180 offers 4
nodetally cordon 0000:18:00.0 --reason test
(
    . /usr/share/bash-completion/completions/nodetally
    COMP_WORDS=(nodetally unco) COMP_CWORD=1
    _nodetally_completion nodetally
    [ "${COMPREPLY[*]}" = uncordon ]
)
[ "$(systemctl show nodetally-ray --value -p UnitFileState)" = disabled ]
passed "completion and the adapter's unit come along"

[ "$(systemctl show nodetally-repair --value -p UnitFileState)" = disabled ]
systemctl start nodetally-repair
follows() { journalctl -u nodetally-repair --no-pager | grep -q 'following the daemon'; }
within 300 follows
systemctl stop nodetally-repair
[ "$(systemctl show nodetally-repair --value -p Result)" = success ]
[ -f /usr/share/doc/nodetally/manual/docs/repair.md ]
passed "the unit for repairs is not enabled, and starts and stops cleanly"

printf '[labels]\nrack = "r12"\n' >>/etc/nodetally/config.toml
pid=$(unit MainPID)
systemctl disable nodetally
dpkg -i /srv/nodetally*.deb
is "active disabled"
[ "$(unit MainPID)" != "$pid" ]
within 180 offers 3
says '"rack":"r12"'
nodetally install
is "active enabled"
[ "$(unit FragmentPath)" -ef $packaged ]
passed "an upgrade of the .deb restarts it, and keeps settings and state"

apt-get purge -qq nodetally
nothing_is_left
passed "a purge leaves nothing"

fake_cards
python3 -m venv /opt/nodetally
/opt/nodetally/bin/pip install -q -f /srv/released nodetally
/opt/nodetally/bin/nodetally install
[ "$(nodetally --version)" = "nodetally 0.1.0" ]
cp -a /opt/nodetally /srv/venv
printf '[labels]\nrack = "r13"\n' >>/etc/nodetally/config.toml
systemctl restart nodetally
within 180 offers 4
nodetally cordon 0000:18:00.0 --reason "from before"
echo 'card2 8 79' >>/srv/fake/nvml.scenario.events
within 120 offers 2
within 60 grep -q xid_79 /var/lib/nodetally/state.json
all_is_kept() {
    is "active enabled"
    within 180 offers 2
    says '"rack":"r13"'
    says 'from before'
    nodetally check | grep '^FAIL: 0000:19:00.0 unhealthy (xid_79)'
    grep -q '^CapEff:.0000000400000000' "/proc/$(unit MainPID)/status"
}
apt-get install -qq /srv/nodetally*.deb
all_is_kept
[ "$(unit FragmentPath)" -ef $packaged ]
[ /etc/systemd/system/multi-user.target.wants/nodetally.service -ef $packaged ]
[ "$(/usr/local/bin/nodetally --version)" = "nodetally $(dpkg-query -Wf '${Version}' nodetally)" ]
passed "the .deb takes over from the release, with its latch, cordon, settings and drop-in"

apt-get remove -qq nodetally
[ "$(unit LoadState) $(unit ActiveState)" = "not-found inactive" ]
[ ! -L /usr/local/bin/nodetally ]
apt-get install -qq /srv/nodetally*.deb
all_is_kept
passed "removal stops it, and keeps settings and state"

tar -cf /srv/kept.tar -C / etc/nodetally var/lib/nodetally etc/systemd/system/nodetally.service.d
apt-get purge -qq nodetally
nothing_is_left
passed "a purge leaves nothing of the release either"

tar -xf /srv/kept.tar -C /
# dpkg removes /opt with the last package in it.
mkdir -p /opt
cp -a /srv/venv /opt/nodetally
/opt/nodetally/bin/pip install -q -f /srv/wheels /srv/wheels/nodetally-*.whl
/opt/nodetally/bin/nodetally install
all_is_kept
passed "the wheel upgrades the release"

tar -xf /srv/nodetally-*.tar.gz -C /opt
/opt/nodetally/bin/nodetally install
all_is_kept
[ "/proc/$(unit MainPID)/exe" -ef /opt/nodetally/python/bin/python3.?? ]
nodetally uninstall
[ "$(unit LoadState) $(unit ActiveState)" = "not-found inactive" ]
rm -r /opt/nodetally
passed "the tarball takes over from the wheel, and is uninstalled"

# Debian's rpm knows of no package that provides /bin/sh.
rpm -i --nodeps /srv/nodetally-*.rpm
all_is_kept
nodetally uninstall --purge
rpm -e nodetally
rm -r /etc/systemd/system/nodetally.service.d
nothing_is_left
passed "the .rpm is installed and removed"
