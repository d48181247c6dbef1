# The .deb on a fresh host, and what its unit allows.
# Stands in for the tool that creates the device nodes, and then hangs.
printf '#!/bin/sh\nid -u >/run/nvidia-smi-ran-as\n[ -e /run/once ] || { touch /run/once; sleep 999; }\n' >/usr/bin/nvidia-smi
chmod +x /usr/bin/nvidia-smi

fake_cards
apt-get install -qq /srv/nodetally*.deb
is "active enabled"
within 120 offers 4
systemctl status nodetally --no-pager | grep 'Status: "OK: GPU 4/4 (H100)"'
[ "$(stat -c %U "/proc/$(unit MainPID)")" = nodetally ]
grep -q 'Seccomp:.2' "/proc/$(unit MainPID)/status"
[ "$(cat /run/nvidia-smi-ran-as)" = 0 ]
passed "hardened and serving"

# A firewall rule's prefix is the one way to have the kernel itself log a chosen line.
kernel_says() {
    nft add table ip log_test
    nft add chain ip log_test out '{ type filter hook output priority 0; }'
    nft add rule ip log_test out udp dport 9 log prefix "\"$1 \""
    echo >/dev/udp/127.0.0.1/9
    nft delete table ip log_test
}
[ "$(cat /proc/sys/kernel/dmesg_restrict)" = 1 ]
echo 'NVRM: Xid (PCI:0000:19:00): 79, written by a program' >/dev/kmsg
kernel_says 'NVRM: Xid (PCI:0000:1b:00): 79, GPU has fallen off the bus.'
within 60 offers 3
nodetally check | grep '^FAIL: 0000:1b:00.0 unhealthy (xid_79)$'
passed "a line of the kernel's withdraws a GPU, and a program's does not"
nodetally clear 0000:1b:00.0

cat >/etc/nodetally/config.toml <<'END'
[checks.rights]
command = ["grep", "^CapEff", "/proc/self/status"]
[checks.home]
command = ["/bin/sh", "-c", "ls /root"]
END
systemctl restart nodetally
# Not `offers`: the second check soon makes the node unhealthy.
within 180 says '"type":"H100"'
within 60 says 'CapEff:\\t0000000000000000'
grep -q '^CapEff:.0000000400000000' "/proc/$(unit MainPID)/status"
for worker in $(cat "/proc/$(unit MainPID)"/task/*/children); do
    if grep -E '^Cap(Eff|Prm|Amb):.*[1-9a-f]$|^Cap(Eff|Prm|Amb):.0*[1-9a-f]' "/proc/$worker/status"; then false; fi
    checked=yes
done
[ "$checked" ]
systemd-analyze security --threshold=25 nodetally | tail -1 | grep 'exposure level'
systemd-analyze security --threshold=25 nodetally >/dev/null
passed "only the daemon has CAP_SYSLOG"

nodetally run-checks home
bash /srv/trial.sh >/tmp/trial 2>&1 || true
grep 'home: critical: .*Permission denied' /tmp/trial
passed "a check can be tried in the service's sandbox"
cp /opt/nodetally/share/nodetally/config.toml /etc/nodetally/config.toml
systemctl restart nodetally
within 180 offers 4

memory=$(($(awk '/^MemTotal/ {print $2}' /proc/meminfo) * 1024))
[ "$memory" -gt "$(unit MemoryMax)" ]
curl -fsS http://127.0.0.1:24790/v1/resources | grep -q "\"capacity\":{\"CPU\":2,\"memory\":$memory,"
passed "the host's size, not the unit's"

pid=$(unit MainPID)
cp /srv/fake/nvml.scenario /srv/fake/good
printf '\ncard2.fault=hang\n' | cat /srv/fake/good - >/srv/fake/next && mv /srv/fake/next /srv/fake/nvml.scenario
within 120 offers 3
# Longer than the watchdog's period, in which nothing may happen.
if within 45 restarted; then false; fi
[ "$(unit MainPID)" = "$pid" ]
journalctl -u nodetally -p warning -o cat | grep '^device .* unknown (timed_out)'
mv /srv/fake/good /srv/fake/nvml.scenario
within 180 offers 4
passed "a hung GPU restarts nothing"

(umask 077 && nodetally cordon 0000:18:00.0 --reason test)
offers 3
kill -STOP "$pid"
within 180 restarted
journalctl -u nodetally -o cat | grep 'Watchdog timeout'
passed "the watchdog restarts a frozen daemon"
within 180 offers 3
passed "a cordon survives a restart"
