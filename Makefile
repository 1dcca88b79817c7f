PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/ready
TORCHES := $(VENV)/torches
CONDA ?= micromamba
ROUNDS ?= 20

.PHONY: demo test test-cluster test-frameworks test-versions soak lint bench screenshot clean

# Exit status 124 means that nccl-doctor ended the job, which is what the demo is meant to show.
demo: $(READY)
	$(BIN)/nccl-doctor run --kill-after 0 -- \
		$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 scenarios/uneven_batches.py; \
		test $$? -eq 124

test: $(READY)
	$(BIN)/pytest -n 3 --dist loadgroup $(ARGS)

# Needs root and Debian: it installs Slurm if that is missing, and starts a cluster in namespaces for each test.
test-cluster: $(VENV)/deepspeed
	tests/cluster/slurm-lab install
	$(BIN)/pytest -n 2 tests/cluster $(ARGS)

# Needs the same, since the DeepSpeed, Megatron and JAX jobs run on that cluster.
test-frameworks: $(VENV)/frameworks
	tests/cluster/slurm-lab install
	$(BIN)/pytest -n 2 tests/frameworks $(ARGS)

# Needs micromamba, or CONDA=conda. Each torch comes from conda-forge, under a Python other than the tool's.
test-versions: $(READY) $(TORCHES)/2.1 $(TORCHES)/2.4 $(TORCHES)/newest
	$(BIN)/pytest -n 3 tests/versions $(ARGS)

# ROUNDS=1 is a quick look.
soak: $(VENV)/frameworks
	SOAK_ROUNDS=$(ROUNDS) $(BIN)/pytest -n 6 tests/soak $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pip compiles a package when it installs it, but not in editable mode.
bench: $(READY)
	$(BIN)/python -m compileall -q nccl_doctor
	$(BIN)/python -m benchmarks.probe_cost
	$(BIN)/python -m benchmarks.start_up
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.time_to_verdict
	$(BIN)/python -m benchmarks.analysis_scale
	$(BIN)/python -m benchmarks.text
	$(BIN)/python -m benchmarks.dumps
	$(BIN)/python -m benchmarks.cluster_scale
	$(BIN)/python -m benchmarks.tui

screenshot: $(READY)
	$(BIN)/nccl-doctor run --run-dir nccl-doctor-runs/screenshot --kill-after 0 -- \
		$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 scenarios/uneven_batches.py; \
		test $$? -eq 124
	$(BIN)/python -m benchmarks.screenshot nccl-doctor-runs/screenshot docs/tui.svg

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[scenarios,dev]'
	touch $@

# Its own list of requirements would bring CUDA's packages.
$(VENV)/deepspeed: $(READY)
	$(BIN)/pip install --quiet setuptools wheel ninja py-cpuinfo pydantic hjson msgpack einops tqdm packaging
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-deps --no-build-isolation deepspeed==0.20.3
	touch $@

# Megatron's requirements would too. JAX gets an environment without torch.
$(VENV)/frameworks: $(VENV)/deepspeed
	$(BIN)/pip install --quiet --editable '.[scenarios,frameworks]' pybind11
	$(BIN)/pip install --quiet --no-deps --no-build-isolation megatron-core==0.16.1
	$(PYTHON) -m venv $(VENV)/jax
	$(VENV)/jax/bin/pip install --quiet jax==0.10.2 jaxlib==0.10.2
	touch $@

$(TORCHES)/2.1: PACKAGES := python=3.10 'pytorch=2.1=cpu*' 'numpy<2'
$(TORCHES)/2.4: PACKAGES := python=3.9 'pytorch=2.4=cpu*' numpy
$(TORCHES)/newest: PACKAGES := 'pytorch[version=">=2.14",build=cpu*]' 'python>=3.13' numpy
$(TORCHES)/%: | $(READY)
	$(CONDA) create --yes --quiet --prefix $(abspath $@) --override-channels --channel conda-forge $(PACKAGES) \
		|| { rm -rf $@; exit 1; }

clean:
	rm -rf $(VENV) nccl-doctor-runs

# Gloo otherwise binds to whatever the host's name resolves to, which may be unreachable.
export GLOO_SOCKET_IFNAME ?= lo
export OMP_NUM_THREADS ?= 1
