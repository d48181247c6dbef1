from rig.programs import output, program

CHECKS = ",".join(
    [
        "not_a_server_error",
        "status_code_conformance",
        "content_type_conformance",
        "response_schema_conformance",
    ]
)


def test_schemathesis_finds_no_server_error_or_schema_mismatch(host, serve, tmp_path):
    gpus = host.add_nvidia(3)
    gpus[0].split({0: "1g.10gb"})
    gpus[1].set(remap_failed=1)
    host.add_metax()
    host.add_tpus(1)
    daemon = serve(deadline="20s")
    daemon.settled()
    (tmp_path / "schemathesis.toml").write_text(
        # An export that cannot name a device file says 503 on purpose.
        '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "3xx", "4xx", "503"]\n'
    )

    report = output(
        *(program("schemathesis"), "run", f"{daemon.url}/openapi.json", f"--checks={CHECKS}"),
        *("--seed=1", "--max-examples=40", "--phases=coverage,fuzzing"),
        cwd=tmp_path,
    )

    assert f"Tested: {len(daemon.get('/openapi.json').json()['paths'])}" in report
