# Any image with Python 3.11 or later, its venv module and glibc, which the vendors' libraries need.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# To build with no network, put every wheel in wheels/ and pass --build-arg PIP_NO_INDEX=1.
ARG PIP_NO_INDEX=0
COPY . /source
RUN python3 -m venv /opt/nodetally \
    && mkdir -p /source/wheels \
    && /opt/nodetally/bin/pip install --no-cache-dir --compile --find-links /source/wheels \
        --constraint /source/constraints.txt "/source[kubernetes]" \
    && /opt/nodetally/bin/pip uninstall --yes pip

FROM ${BASE}
COPY --from=build /opt/nodetally /opt/nodetally
# Slim images ship the standard library uncompiled, and our user cannot write a cache for it.
RUN python3 -m compileall -q -x '/(tests?|site-packages|lib2to3)/' \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && install -d -o 10001 -g 10001 /var/lib/nodetally
# Loopback inside a container reaches no one; publishing the port decides who can connect.
ENV PATH=/opt/nodetally/bin:/usr/local/bin:/usr/bin:/bin \
    NODETALLY_LISTEN=[::]:24790 \
    NVIDIA_DRIVER_CAPABILITIES=utility
USER 10001:10001
EXPOSE 24790
HEALTHCHECK --interval=30s --timeout=10s CMD ["nodetally", "wait", "--for", "alive", "--timeout", "5s"]
ENTRYPOINT ["nodetally"]
CMD ["serve"]
