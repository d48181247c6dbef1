import re
from pathlib import Path

from rig.certificates import issue, key_of
from rig.daemon import run
from rig.programs import job, output, program, prometheus
from rig.wheels import install, wheel


def test_install_can_be_repeated_and_undone_and_its_unit_is_sound(host, tmp_path):
    analyze, root = program("systemd-analyze"), tmp_path / "image"
    command = install(tmp_path / "venv", wheel(tmp_path / "dist"))
    unit, settings = (
        root / "etc/systemd/system/nodetally.service",
        root / "etc/nodetally/config.toml",
    )

    assert run(host, "install", "--root", root, command=command).returncode == 0
    settings.write_text("interval = 1\n")
    assert run(host, "install", "--root", root, command=command).returncode == 0

    assert settings.read_text() == "interval = 1\n"
    assert (root / "usr/local/bin/nodetally").readlink() == Path(*command)
    assert output(analyze, "verify", "--recursive-errors=no", unit) == ""
    report = output(analyze, "security", "--offline=true", "--threshold=25", unit)
    print(re.search("Overall exposure.*", report)[0])
    output(program("systemd-sysusers"), f"--root={root}")
    assert "nodetally:" in (root / "etc/passwd").read_text()

    assert run(host, "uninstall", "--root", root, command=command).returncode == 0
    assert (unit.exists(), settings.exists()) == (False, True)
    run(host, "uninstall", "--root", root, "--purge", command=command)
    assert not list(root.rglob("nodetally*"))


def test_prometheus_scrapes_over_tls_with_the_token_and_not_without(host, serve, tmp_path):
    host.add_nvidia(8)
    ca = issue(tmp_path, "ca")
    server, client = issue(tmp_path, "server", ca, "IP:127.0.0.1"), issue(tmp_path, "client", ca)
    (token := tmp_path / "token").write_text("secret\n")
    daemon = serve(
        tls_cert_file=server, tls_key_file=key_of(server), tls_client_ca_file=ca, token_file=token
    )
    tls = {"ca_file": str(ca), "cert_file": str(client), "key_file": str(key_of(client))}
    secure = {"scheme": "https", "tls_config": tls}
    jobs = [
        job(daemon.port, authorization={"credentials_file": str(token)}, **secure),
        job(daemon.port, name="tokenless", **secure),
    ]

    with prometheus(tmp_path, *jobs) as scraper:
        assert scraper.values('nodetally_resource_allocatable{resource="GPU"} == 8') == [8]
        assert scraper.values('up{job="tokenless"}') == [0]
