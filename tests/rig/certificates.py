"""A throwaway certificate authority."""

from rig.programs import output, program


def issue(folder, name, authority=None, names="DNS:gpu-17.example"):
    """Returns the certificate's path; its key is beside it."""
    certificate = folder / f"{name}.crt"
    flags = ["-subj", f"/CN={name}", "-out", certificate, "-keyout", key_of(certificate)]
    if authority:
        flags += [
            "-CA",
            authority,
            "-CAkey",
            key_of(authority),
            "-addext",
            f"subjectAltName={names}",
        ]
        flags += ["-addext", "basicConstraints=CA:FALSE"]
    else:
        flags += ["-addext", "keyUsage=keyCertSign"]
    curve = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    output(program("openssl"), "req", "-x509", "-nodes", "-days", "2", *curve, *flags)
    return certificate


def key_of(certificate):
    return certificate.with_suffix(".key")
