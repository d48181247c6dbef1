PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests mostly wait on other processes, so a few more than there are cores is quickest.
JOBS ?= 4

.PHONY: run demo test test-long test-integration test-ray test-slurm test-current-slurm test-kubernetes test-packages test-systemd test-kubelet test-image test-hardware test-recordings bench wheel packages chaos lint format docs pins proto clean

run: $(VENV)/.has-runtime  ## Serve this host; pass flags in ARGS
	$(BIN)/nodetally serve $(ARGS)

demo: $(VENV)/.has-runtime  ## Serve a simulated node
	$(BIN)/nodetally serve --demo $(ARGS)

test: $(VENV)/.has-test  ## Needs a C compiler and nothing else
	$(BIN)/python -m compileall -q daemon probes
	$(BIN)/pytest -q -n $(JOBS) -m 'not long'

test-long: $(VENV)/.has-test  ## The scenarios that would make `make test` slow
	$(BIN)/pytest -q -n $(JOBS) -m long

test-integration: $(VENV)/.has-test $(VENV)/.has-integration  ## Against real third-party programs
	$(BIN)/pytest -q -n 2 tests/integration tests/endurance
	$(MAKE) -j2 --output-sync test-slurm test-ray test-kubernetes test-current-slurm

# Each has a network of its own, so they can run side by side.
test-ray: $(VENV)/.has-test $(VENV)/.has-integration
	tests/rig/isolated $(BIN)/pytest -q tests/schedulers -k 'ray and not slurm'

test-kubernetes: $(VENV)/.has-test $(VENV)/.has-integration
	tests/rig/isolated $(BIN)/pytest -q tests/schedulers -k 'not ray and not slurm'

# These tests mostly wait for Slurm.
test-slurm: $(VENV)/.has-test
	tests/rig/isolated $(BIN)/pytest -q -n 2 tests/schedulers -k slurm

test-current-slurm: $(VENV)/.has-test build/slurm
	SLURM_ROOT=$(CURDIR)/build/slurm tests/rig/isolated $(BIN)/pytest -q -n 2 tests/schedulers -k slurm

# The tests run this machine's packages, so they wait for no others.
test-packages test-systemd: ARCHITECTURES ?= $(shell uname -m)

test-packages: $(VENV)/.has-test packages build/glibc-2.17  ## In a root with an old glibc and no Python; as root
	tests/rig/isolated $(BIN)/pytest -q tests/system/test_packages.py

test-systemd: $(VENV)/.has-test packages build/debian  ## The .deb and its unit under real systemd, in qemu; as root
	$(BIN)/pytest -q -rP -n 2 tests/system/test_systemd.py

test-kubelet: $(VENV)/.has-test build/debian build/containerd  ## The chart under a real kubelet, in qemu; as root
	PYTHONPATH=tests $(BIN)/python -m rig.guest
	tests/rig/isolated $(BIN)/pytest -q -s tests/system/test_kubelet_*.py

test-image: $(VENV)/.has-test build/debian  ## The Dockerfile, with buildah; as root
	$(BIN)/pytest -q tests/system/test_image.py

test-hardware: $(VENV)/.has-test  ## Against nvidia-smi and mx-smi on real GPUs; skips without one
	$(BIN)/pytest -q -s tests/hardware; status=$$?; mkdir -p build; \
		$(BIN)/nodetally capture --anonymous --for 15s --output build/hardware.json.gz && exit $$status

test-recordings: $(VENV)/.has-test  ## Replay each file below the folder RECORDINGS
	RECORDINGS="$(RECORDINGS)" $(BIN)/pytest -q -s tests/recordings

bench: $(VENV)/.has-test $(VENV)/.has-integration build/peers build/released  ## Beside the peers; see docs/performance.md
	$(BIN)/python -m compileall -q daemon probes
	PYTHONPATH=tests tests/rig/isolated $(BIN)/python benchmarks/bench.py $(ARGS)

wheel: | $(BIN)/python  ## Build dist/nodetally-*.whl
	$(BIN)/python -m pip wheel -q --no-deps -w dist .

packages:  ## Build the .deb, the .rpm and the tarball; needs micromamba, dpkg-deb and rpmbuild
	$(PYTHON) -B packaging/packages.py $(ARCHITECTURES)

chaos: $(VENV)/.has-test  ## The long forms of the chaos and soak tests
	CHAOS_STEPS=500 SOAK_POLLS=20000 $(BIN)/pytest -q -s tests/endurance/test_chaos.py tests/endurance/test_soak.py
	CHAOS_STEPS=500 tests/rig/isolated $(BIN)/pytest -q -s tests/schedulers/test_adapter_chaos.py

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: $(VENV)/.has-lint
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(VENV)/.has-test  ## Rewrite the tables in docs/ that come from the code
	PYTHONPATH=tests $(BIN)/python -m rig.reference

pins:  ## Refresh constraints.txt; needs uv
	uv pip compile -q --all-extras --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml -o constraints.txt

proto:  ## After a change of the kubelet's messages.proto; needs uv
	uvx --from grpcio-tools==1.86.0 python -m grpc_tools.protoc -Idaemon --python_out=daemon \
		--pyi_out=daemon daemon/nodetally/kubelet/messages.proto

clean:
	rm -rf $(VENV) build dist

build/peers: benchmarks/peers.txt
	$(PYTHON) -m venv $@
	$@/bin/pip install -q -r $<
	touch $@

build/released:
	$(PYTHON) -m venv $@
	$@/bin/pip install -q -c constraints.txt git+file://$(CURDIR)@1913de7

# Debian 12 has Prometheus 2, and the tests want both. This changes nothing of the host's apt.
APT_3 = apt-get -qq -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts=$(CURDIR)/$@.partial \
	-o Dir::State::Lists=$(CURDIR)/$@.partial/lists -o Dir::Cache=$(CURDIR)/$@.partial -o APT::Sandbox::User=root
build/prometheus3:
	rm -rf $@.partial && mkdir -p $@.partial/lists/partial
	apt-get indextargets --no-release-info --format 'deb $$(REPO_URI) unstable main' 'Release: bookworm' \
		| head -1 >$@.partial/unstable.list
	$(APT_3) update
	cd $@.partial && $(APT_3) download prometheus
	dpkg-deb -x $@.partial/prometheus_*.deb $@
	rm -r $@.partial

# Debian 12 has Slurm 22.05. An empty status file makes apt fetch all that the current one needs.
build/slurm:
	rm -rf $@.partial && mkdir -p $@.partial/lists/partial $@.partial/archives/partial
	touch $@.partial/status
	apt-get indextargets --no-release-info --format 'deb $$(REPO_URI) unstable main' 'Release: bookworm' \
		| head -1 >$@.partial/unstable.list
	$(APT_3) update
	$(APT_3) -o Dir::State::status=$(CURDIR)/$@.partial/status install -y --download-only \
		--no-install-recommends slurmd slurmctld slurm-client
	for package in $@.partial/archives/*.deb; do dpkg-deb -x $$package $@.partial/root; done
	mv $@.partial/root $@
	rm -r $@.partial

# NVIDIA's own NVML of three drivers, from Debian's non-free section. It loads without a GPU.
build/nvml:
	rm -rf $@.partial && mkdir -p $@.partial/lists/partial
	for suite in bookworm trixie; do \
		apt-get indextargets --no-release-info --format "deb \$$(REPO_URI) $$suite non-free" \
			'Release: bookworm' | head -1; done >$@.partial/non-free.list
	$(APT_3) update
	cd $@.partial && $(APT_3) download libnvidia-tesla-470-ml1/bookworm libnvidia-ml1/bookworm libnvidia-ml1/trixie
	for package in $@.partial/*.deb; do dpkg-deb -x $$package $@.partial/root; done
	mv $@.partial/root $@
	rm -r $@.partial

build/glibc-2.17:
	rm -rf $@.partial
	micromamba create -q -y -p $(CURDIR)/$@.partial -c conda-forge sysroot_linux-64=2.17
	mv $@.partial/*/sysroot $@
	rm -rf $@.partial

# CDI needs Debian 13's containerd, which runs on 12; its runc does not.
build/containerd:
	rm -rf $@.partial && mkdir -p $@.partial/lists/partial
	apt-get indextargets --no-release-info --format 'deb $$(REPO_URI) trixie main' 'Release: bookworm' \
		| head -1 >$@.partial/trixie.list
	$(APT_3) update
	cd $@.partial && $(APT_3) download containerd && apt-get -qq download runc busybox-static
	for package in $@.partial/*.deb; do dpkg-deb -x $$package $@.partial/root; done
	mv $@.partial/root $@
	rm -r $@.partial

build/debian:
	rm -rf $@.partial
	debootstrap --variant=minbase \
		--include=systemd,systemd-sysv,dbus,udev,python3,python3-venv,curl,kmod,nftables,linux-image-cloud-amd64 \
		bookworm $@.partial $(MIRROR)
	mv $@.partial $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.$(if $(filter runtime,$*),,[$*])'
	touch $@
